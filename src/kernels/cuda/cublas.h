// Large products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>

#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {

// out[token][n] = alpha * sum over k of x[token][k] * weight[n][k]. Both operands are row-major,
// and of one element type.
struct ProductShape {
  Element operands;
  LinearOutput output;
  int outputs;
  int depth;
  int x_stride;
  int out_stride;

  auto operator<=>(const ProductShape&) const = default;
};

// Of E2M1 operands, as library_scale_offset() lays them out.
struct BlockScales {
  const void* weight = nullptr;
  const void* x = nullptr;
};

class Cublas {
 public:
  explicit Cublas(const Stream& queue);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // Every pointer is a multiple of 16 bytes.
  void multiply(const ProductShape& shape, int tokens, float alpha, const void* weight,
                const void* x, void* out, Workspace workspace, const BlockScales& scales = {});

  // The kernels linear_cublaslt_bf16 and linear_cublaslt_fp8.
  void linear(const LinearArgs& args, Workspace workspace, bool fp8);
  // For the kernels linear_cublaslt_requantized and linear_cublaslt_fp4.
  LibraryProduct product();

 private:
  const Stream& queue_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<ProductShape, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace nybble::gpu
