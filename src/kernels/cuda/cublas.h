// cuBLASLt's GEMM.
#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {

class Cublas {
 public:
  explicit Cublas(const Stream& stream);
  Cublas(const Cublas&) = delete;
  Cublas& operator=(const Cublas&) = delete;
  ~Cublas();

  void gemm(const LibraryGemmArgs& args, Workspace workspace);

 private:
  const Stream& stream_;
  cublasLtHandle_t handle_ = nullptr;
  // By all that describes a GEMM but its M.
  std::map<std::array<int, 6>, cublasLtMatmulAlgo_t> algorithms_;
};

}  // namespace nybble::gpu
