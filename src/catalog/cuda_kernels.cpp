#include "catalog/catalog.h"
#include "catalog/layouts.h"

namespace nybble {

std::span<const KernelInfo> cuda_kernels() { return {}; }
size_t gpu_tiles_bytes(const WeightDesc& desc) { return desc.stored_bytes(); }

}  // namespace nybble
