// The kernels that write and read gpu_tiles with no matrix instructions.
#pragma once

#include <functional>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu {

// The embedding and the plain linear layers.
std::vector<NamedLauncher> tile_launchers(const Stream& queue);

void pack_slab(const Stream& queue, const WeightDesc& desc, const Slab& slab,
               const uint8_t* device_staging, void* destination);

// Writes rows [first, first + count) of one part, row-major: as E4M3 if `keep_fp8`, else as decoded
// BF16. Returns the factor that they lack. The weight's width is a multiple of 16.
float unpack_rows(const Stream& queue, const PackedWeight& weight, int part, int first, int count,
                  bool keep_fp8, void* out);

// out [tokens, outputs] = x [tokens, depth] * weight [outputs, depth]^T, with no padding.
// The operands are E4M3, or E2M1 if they have scales.
struct LibraryProductArgs {
  int tokens;
  int outputs;  // a multiple of 16
  int depth;    // a multiple of 64
  const uint8_t* x;
  const uint8_t* weight;
  Bf16* out;
  const uint8_t* x_scales = nullptr;
  const uint8_t* weight_scales = nullptr;
};
using LibraryProduct = std::function<void(const LibraryProductArgs&, Workspace)>;

// An NVFP4 layer through a library's FP8 product.
void linear_requantized(const Stream& queue, const LinearArgs& args, Workspace workspace,
                        const LibraryProduct& multiply);
// The same through its FP4 product.
void linear_library_fp4(const Stream& queue, const LinearArgs& args, Workspace workspace,
                        const LibraryProduct& multiply);

// Those two, as linear_cublaslt_requantized and, on FP4 units, linear_cublaslt_fp4.
inline NamedLauncher library_launcher(const Stream& queue, bool fp4,
                                      const LibraryProduct& multiply) {
  return {fp4 ? "linear_cublaslt_fp4" : "linear_cublaslt_requantized",
          [&queue, fp4, multiply](const OpArgs& args, Workspace workspace) {
            (fp4 ? linear_library_fp4 : linear_requantized)(queue, std::get<LinearArgs>(args),
                                                            workspace, multiply);
          }};
}

// cuBLASLt keeps block scales in tiles of 128 rows by 4 groups, and pads them with zeros.
NYBBLE_ANYWHERE size_t library_scale_offset(int row, int group, int depth) {
  const size_t tile = static_cast<size_t>(row / 128) * (depth / 64) + group / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + group % 4;
}

// Turns the products of packed rows [first_row, first_row + count) into the layer's output.
void finish_products(const Stream& queue, const LinearArgs& args, int first_row, int count,
                     const Bf16* products, const float* token_scales);

}  // namespace nybble::gpu
