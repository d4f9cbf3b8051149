#include "kernels/cuda/runtime.h"
#include "kernels/cuda/sm120/kernels.h"
#include "kernels/gpu/cards.h"
#include "kernels/gpu/library_twin.h"

namespace nybble::gpu {
namespace {

class DisguisedBackend final : public CudaBackend {
 public:
  explicit DisguisedBackend(const DeviceInfo& card) : CudaBackend(0) {
    if (device_.architecture != "sm_90") fail("the twins need a Hopper card, not {}", device_.name);
    device_.architecture = card.architecture;
    device_.features = card.features;
    queue_.shared_bytes = device_.shared_bytes_per_block = card.shared_bytes_per_block;
    queue_.overlaps = (card.features & kTma) != 0;
    add(sm120_launchers(queue_));
    add({cublaslt_launcher(queue_, CublasOperands::fp4, twins::library_gemm(queue_))});
  }
};

}  // namespace

std::unique_ptr<Backend> open_as(const DeviceInfo& card) {
  return std::make_unique<DisguisedBackend>(card);
}

bool is_software_model() { return false; }

}  // namespace nybble::gpu
