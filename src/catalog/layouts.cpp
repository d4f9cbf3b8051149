#include "catalog/layouts.h"

#include "catalog/gpu_tiles.h"

namespace nybble {

size_t packed_bytes(Layout layout, const WeightDesc& desc) {
  return layout == Layout::cpu_panels ? cpu_panels_bytes(desc) : TileGrid(desc).bytes();
}

}  // namespace nybble
