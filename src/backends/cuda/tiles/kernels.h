// The kernels that write and read gpu_tiles with no matrix instructions.
#pragma once

#include <functional>

#include "backends/gpu/kernels.h"
#include "backends/gpu/pack.h"

namespace nybble::gpu {

// The embedding and the plain linear layers.
std::vector<NamedLauncher> tile_launchers(const Queue& queue);

void pack_slab(const Queue& queue, const WeightDesc& desc, const Slab& slab,
               const uint8_t* device_staging, void* destination);

// Writes rows [first, first + count) of one part, row-major: as E4M3 if `keep_fp8`, else as decoded
// BF16. Returns the factor that they lack. The weight's width is a multiple of 16.
float unpack_rows(const Queue& queue, const PackedWeight& weight, int part, int first, int count,
                  bool keep_fp8, void* out);

// out [tokens, outputs] = x [tokens, depth] * weight [outputs, depth]^T, with no padding.
struct Fp8ProductArgs {
  int tokens;
  int outputs;  // a multiple of 16
  int depth;    // a multiple of 64
  const uint8_t* x;
  const uint8_t* weight;
  Bf16* out;
};
using Fp8Product = std::function<void(const Fp8ProductArgs&, Workspace)>;

// An NVFP4 layer through a library's FP8 product.
void linear_requantized(const Queue& queue, const LinearArgs& args, Workspace workspace,
                        const Fp8Product& multiply);

}  // namespace nybble::gpu
