#include "kernels/cuda/sm120/kernels.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/gpu/cards.h"
#include "kernels/gpu/library_twin.h"
#include "kernels/gpu/model_backend.h"

namespace nybble::gpu {
namespace {

std::vector<NamedLauncher> nvidia_launchers(const Stream& queue) {
  std::vector<NamedLauncher> all;
  using enum CublasOperands;
  for (const CublasOperands operands : {bf16, fp8, requantized, fp4}) {
    all.push_back(cublaslt_launcher(queue, operands, twins::library_gemm(queue)));
  }
  for (const auto list : {portable_launchers, tile_launchers, sm80_launchers, sm120_launchers}) {
    for (const NamedLauncher& launcher : list(queue)) all.push_back(launcher);
  }
  return all;
}

}  // namespace

std::unique_ptr<Backend> open_as(const DeviceInfo& card) {
  DeviceInfo device = card;
  device.num_sms = 5;  // so that small cases have both whole blocks and cut ones
  return std::make_unique<ModelBackend>(device, nvidia_launchers, pack_slab);
}

bool is_software_model() { return true; }

}  // namespace nybble::gpu
