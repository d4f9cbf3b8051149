// The sizes of the resident weight layouts.
#pragma once

#include <cstddef>

#include "base/weight.h"

namespace nybble {

size_t cpu_panels_bytes(const WeightDesc& desc);
size_t packed_bytes(Layout layout, const WeightDesc& desc);

// The scratch that Backend::pack needs.
inline size_t pack_scratch_bytes(Layout layout) {
  return layout == Layout::none || layout == Layout::cpu_panels ? 0 : size_t{64} << 20;
}

// A packed stack is these arrays, one after another. Each has that many bytes for every expert.
std::vector<size_t> expert_array_bytes(Layout layout, WeightDesc desc);

}  // namespace nybble
