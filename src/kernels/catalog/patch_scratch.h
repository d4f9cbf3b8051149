// How the kernels of patch_attention lay out their operands in the workspace.
#pragma once

#include <cstddef>

#include "ops/tower/tower.h"

namespace nybble {

// Some patches of one head, on a CPU.
struct CpuKeyBlock {
  static constexpr int kKeys = 64;
  static constexpr int kPitch = round_up(kMaxPatchHeadDim, 16);

  float keys[kMaxPatchHeadDim][kKeys];
  float values[kKeys][kPitch];
};

// On a GPU every head has 80 elements, in 8 x 8 matrices of BF16. That is what ldmatrix loads, and
// wgmma's layout without a swizzle. A run of patches is one contiguous copy.
//
// Queries and keys are rotated and end in zeros. Their elements 2j and 2j + 1 are the head's pair
// j. The last 8 elements of a value are ones, so the product with the softmax weights also sums
// them. Padding repeats the last patch's query and key, with a value of all zeros, so it needs no
// mask.
struct PackedHeads {
  static constexpr int kDim = kMaxPatchHeadDim + 8;
  static constexpr int kPatchMultiple = 128;

  // Of 8 patches. Row r of matrix m has elements 8m to 8m + 7 of patch r. For values it is
  // transposed: it has element 8m + r of each patch.
  struct alignas(16) Octet {
    uint32_t pairs[kDim / 8][8][4];
  };
  enum Part : uint8_t { kQueries, kKeys, kValues };

  Octet* octets;  // [part][head][patches / 8]
  int heads;
  int patches;  // with the padding

  PackedHeads(void* workspace, int num_heads, int num_patches)
      : octets(static_cast<Octet*>(workspace)),
        heads(num_heads),
        patches(round_up(num_patches, kPatchMultiple)) {}

  size_t bytes() const { return sizeof(Octet) * 3 * heads * (patches / 8); }
  NYBBLE_ANYWHERE Octet* of(int part, int head) const {
    return octets + static_cast<size_t>(part * heads + head) * (patches / 8);
  }
};

}  // namespace nybble
