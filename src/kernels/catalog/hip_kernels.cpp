// The kernels of CDNA GPUs. No GPU has timed them, so their costs only put them in order.
#include <vector>

#include "kernels/catalog/cdna_linear_kernels.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

size_t mfma_decode_workspace(const Problem& problem, const LaunchSize& size,
                             const DeviceInfo& device) {
  return MfmaDecodeSplits::bytes(problem.as<AttentionProblem>().shape, size.sequences,
                                 device.num_sms);
}

constexpr KernelInfo kMixers[] = {
    {.name = "attention_mfma_decode",
     .summary = "splits the context, and reads the cache straight into MFMA operands",
     .op = AttentionArgs::kOp,
     .device = DeviceKind::hip,
     .needs = kMfma,
     .shared_bytes = 17 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .max_tokens = 1,
     .declines = head_size_declines,
     .workspace_bytes = mfma_decode_workspace,
     .cost = linear_in_tokens<10>},
    {.name = "attention_mfma",
     .summary = "flash attention a KV block at a time, with the next one on its way",
     .op = AttentionArgs::kOp,
     .device = DeviceKind::hip,
     .needs = kMfma,
     .shared_bytes = 64 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .declines = head_size_declines,
     .cost = linear_in_tokens<60>},
    {.name = "gated_delta_mfma",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = GatedDeltaArgs::kOp,
     .device = DeviceKind::hip,
     .needs = kMfma,
     .shared_bytes = 59 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_tokens<40>},
};

std::vector<KernelInfo> declare() {
  std::vector<KernelInfo> kernels = portable_kernels(DeviceKind::hip);
  for (const KernelInfo& kernel : cdna_linear_kernels()) kernels.push_back(kernel);
  kernels.insert(kernels.end(), std::begin(kMixers), std::end(kMixers));
  return kernels;
}

}  // namespace

std::span<const KernelInfo> hip_kernels() {
  static const std::vector<KernelInfo> kernels = declare();
  return kernels;
}

}  // namespace nybble
