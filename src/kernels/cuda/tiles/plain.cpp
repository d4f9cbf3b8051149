#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/row_readers.h"

namespace nybble::gpu {

std::vector<NamedLauncher> tile_launchers(const Stream& queue) {
  return row_launchers<Tiles>(queue);
}

}  // namespace nybble::gpu
