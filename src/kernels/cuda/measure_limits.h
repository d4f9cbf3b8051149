#pragma once

#include "device/backend.h"
#include "kernels/cuda/cublas.h"

namespace nybble::gpu {

// Times a kernel that only reads, and cuBLASLt's GEMMs of 8192^3, all on random data.
DeviceLimits measure_limits(Backend& backend, const Stream& stream, Cublas& cublas);

// Times SM120's block-scaled instructions on registers, for the FP4 rate and the full FP8 rate.
void measure_scaled_mma(Backend& backend, const Stream& stream, DeviceLimits& limits);

}  // namespace nybble::gpu
