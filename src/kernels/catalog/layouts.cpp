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

}  // namespace nybble
