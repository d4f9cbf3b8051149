#include "backends/cuda/tiles/codec.h"
#include "backends/cuda/tiles/kernels.h"
#include "backends/gpu/row_readers.h"

namespace nybble::gpu {

std::vector<NamedLauncher> tile_launchers(const Queue& queue) {
  return row_launchers<Tiles>(queue);
}

}  // namespace nybble::gpu
