#include "kernels/cuda/runtime.h"
#include "kernels/cuda/sm120/kernels.h"
#include "kernels/cuda/sm89/kernels.h"
#include "kernels/gpu/emulated_library.h"
#include "kernels/gpu/other_gpus.h"

namespace nybble::gpu {
namespace {

class DisguisedBackend final : public CudaBackend {
 public:
  explicit DisguisedBackend(const DeviceInfo& target) : CudaBackend(0) {
    if (device_.architecture != "sm_90") fail("this test needs a Hopper GPU, not {}", device_.name);
    device_.architecture = target.architecture;
    device_.features = target.features;
    stream_.shared_bytes = device_.shared_bytes_per_block = target.shared_bytes_per_block;
    stream_.streaming_bytes = streaming_bytes(device_);
    stream_.bytes_per_second = target.bytes_per_second;
    stream_.overlaps = (target.features & kTma) != 0;
    add(sm89_launchers(stream_));
    add(sm120_launchers(stream_));
    add({cublaslt_launcher(stream_, CublasOperands::fp4, emulated::library_gemm(stream_))});
  }
};

}  // namespace

std::unique_ptr<Backend> open_as(const DeviceInfo& target) {
  return std::make_unique<DisguisedBackend>(target);
}

bool is_emulator() { return false; }

}  // namespace nybble::gpu
