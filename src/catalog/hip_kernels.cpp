// The kernels of CDNA cards.
#include <vector>

#include "catalog/catalog.h"

namespace nybble {
namespace {

std::vector<KernelInfo> declare() {
  std::vector<KernelInfo> kernels;
  for (KernelInfo kernel : cuda_kernels()) {
    kernel.device = DeviceKind::hip;
    if (kernel.needs == 0) kernels.push_back(kernel);
  }
  return kernels;
}

}  // namespace

std::span<const KernelInfo> hip_kernels() {
  static const std::vector<KernelInfo> kernels = declare();
  return kernels;
}

}  // namespace nybble
