// Large products through cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <map>

#include "backends/gpu/platform.h"
#include "ops/ops.h"

namespace nybble::gpu {

// out[token][n] = alpha * sum over k of x[token][k] * weight[n][k]. Both operands are row-major,
// and BF16 or E4M3 alike.
struct ProductShape {
  bool fp8;
  LinearOutput output;
  int outputs;
  int depth;
  int x_stride;
  int out_stride;

  auto operator<=>(const ProductShape&) const = default;
};

class Cublas {
 public:
  explicit Cublas(const Queue& queue);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  // Every pointer is a multiple of 16 bytes.
  void multiply(const ProductShape& shape, int tokens, float alpha, const void* weight,
                const void* x, void* out, Workspace workspace);

  // The kernels linear_cublaslt_bf16 and linear_cublaslt_fp8.
  void linear(const LinearArgs& args, Workspace workspace, bool fp8);
  // The kernel linear_cublaslt_requantized.
  void linear_requantized(const LinearArgs& args, Workspace workspace);

 private:
  const Queue& queue_;
  cublasLtHandle_t handle_ = nullptr;
  std::map<ProductShape, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace nybble::gpu
