#pragma once

#include <hip/hip_runtime_api.h>

#include "base/error.h"

namespace nybble::gpu {

// `action` completes "cannot ...".
inline void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  static_cast<void>(hipGetLastError());  // so that a later call does not report it again
  fail("HIP cannot {}: {} ({})", action, hipGetErrorString(status), hipGetErrorName(status));
}

}  // namespace nybble::gpu
