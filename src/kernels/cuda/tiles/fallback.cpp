#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/row_readers.h"

namespace nybble::gpu {

std::vector<NamedLauncher> tile_launchers(const Stream& stream) {
  return row_launchers<Tiles>(stream);
}

}  // namespace nybble::gpu
