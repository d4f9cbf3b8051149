#pragma once

#include "device/backend.h"
#include "kernels/cuda/cublas.h"

namespace nybble::gpu {

// Times a kernel that only reads, and cuBLASLt's products of 8192^3, all on random data.
DeviceLimits measure_limits(Backend& backend, const Stream& queue, Cublas& cublas);

// Times SM120's block-scaled instructions on registers, for the FP4 rate and the full FP8 rate.
void measure_scaled_mma(Backend& backend, const Stream& queue, DeviceLimits& limits);

}  // namespace nybble::gpu
