#include "catalog/catalog.h"
#include "catalog/layouts.h"

namespace nybble {

std::span<const KernelInfo> cpu_kernels() { return {}; }
size_t cpu_panels_bytes(const WeightDesc& desc) { return desc.stored_bytes(); }

}  // namespace nybble
