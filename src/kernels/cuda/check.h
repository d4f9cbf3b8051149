#pragma once

#include <cuda_runtime_api.h>

#include "base/error.h"

namespace nybble::gpu {

// `action` completes "cannot ...".
inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call does not report it again
  fail("CUDA cannot {}: {} ({})", action, cudaGetErrorString(status), cudaGetErrorName(status));
}

}  // namespace nybble::gpu
