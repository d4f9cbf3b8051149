#include "kernels/catalog/layouts.h"

#include "kernels/catalog/cdna_tiles.h"
#include "kernels/catalog/gpu_tiles.h"

namespace nybble {

size_t packed_bytes(Layout layout, const WeightDesc& desc) {
  if (layout == Layout::cpu_panels) return cpu_panels_bytes(desc);
  const size_t global_scales = layout == Layout::cdna_tiles ? SliceGrid(desc).global_scales_offset
                                                            : TileGrid(desc).global_scales_offset;
  return global_scales + sizeof(float) * desc.experts * count_row_tiles(desc) * kTileRows;
}

std::vector<size_t> expert_array_bytes(Layout layout, WeightDesc desc) {
  desc.experts = 1;
  const size_t all = packed_bytes(layout, desc);
  if (layout == Layout::cpu_panels) return {all};
  if (layout != Layout::cdna_tiles) {
    const size_t tiles = TileGrid(desc).global_scales_offset;
    return {tiles, all - tiles};
  }
  const SliceGrid grid(desc);
  return {grid.scales_offset, grid.global_scales_offset - grid.scales_offset,
          all - grid.global_scales_offset};
}

}  // namespace nybble
