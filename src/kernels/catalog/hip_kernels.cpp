// The kernels of CDNA GPUs. None has been timed: the GEMMs' costs are computed from published
// rates, and the others' only put them in order.
#include <algorithm>
#include <cmath>

#include "kernels/catalog/cdna_tiles.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

constexpr double kHipLaunchMicroseconds = 4;
constexpr double kBytesPerMicrosecond = 13e3;

// Microseconds in which a compute unit's matrix cores multiply an MMA tile by 16 tokens.
double mma_tile_time(const Problem& problem, const DeviceInfo& device) {
  const double cycles = device.architecture == "gfx90a" ? 8 : 4;
  return ceil_div(problem.weight().size_k, 16) * cycles / 1700;
}

double total_time(const Problem& problem, const ExpertLoad& load, double compute_time,
                  const DeviceInfo& device) {
  const double bytes = load.experts * static_cast<double>(problem.weight().stored_bytes()) /
                       problem.weight().experts;
  return kHipLaunchMicroseconds +
         std::max(compute_time, bytes / kBytesPerMicrosecond / device.num_sms);
}

// Loading both operands for every product holds it to about half the matrix cores' rate.
double direct_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, num_tokens);
  const double groups = load.num_tokens <= 16 ? 1 : 2 * std::ceil(load.num_tokens / 32);
  const double tiles = load.experts * groups * count_mma_tiles(problem.weight()) / device.num_sms;
  const double least_tiles = std::min(2.0, groups) * 2;
  return total_time(problem, load,
                    2 * std::max(tiles, least_tiles) * mma_tile_time(problem, device), device);
}

template <bool kFp8>
double tiled_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, num_tokens);
  const int mma_tiles = tiled_block_mma_tiles(tile_code(problem.weight().format));
  const double blocks = load.experts * std::ceil(load.num_tokens / kExpertTileTokens) *
                        ceil_div(count_mma_tiles(problem.weight()), mma_tiles);
  const double tiles = std::max(1.0, blocks / device.num_sms) * mma_tiles * kExpertTileTokens / 16;
  return (kFp8 ? kHipLaunchMicroseconds : 0) +
         total_time(problem, load, (kFp8 ? 0.75 : 1.3) * tiles * mma_tile_time(problem, device),
                    device);
}

size_t fp8_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return size_t{1} * size.num_tokens * problem.weight().size_k;
}

size_t mfma_decode_workspace(const Problem& problem, const LaunchSize& size,
                             const DeviceInfo& device) {
  return MfmaDecodeSplits::bytes(problem.as<AttentionProblem>().shape, size.sequences,
                                 device.num_sms);
}

constexpr KernelInfo kCdnaKernels[] = {
    {.name = "linear_mfma_direct",
     .summary = "reads the packed weights straight into registers, and dequantizes them there",
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .declines = ragged_width_declines,
     .cost = direct_cost},
    {.name = "linear_mfma_tiled",
     .summary = "dequantizes the packed weights in registers, once for 64 tokens in the LDS",
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .min_tokens = 17,
     .declines = ragged_width_declines,
     .cost = tiled_cost<false>},
    {.name = "linear_mfma_fp8",
     .summary = "quantizes the input with the checkpoint's scale for the FP8 units",
     .needs = kMfma | kFp8Units,
     .shared_bytes = 18 << 10,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = 17,
     .declines = static_fp8_declines,
     .workspace_bytes = fp8_workspace,
     .cost = tiled_cost<true>},
    {.name = "expert_mfma_direct",
     .summary = "reads each chosen expert's packed weights straight into registers",
     .op = ExpertLinearArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .declines = ragged_width_declines,
     .cost = direct_cost},
    {.name = "expert_mfma_tiled",
     .summary = "dequantizes an expert's packed weights in registers, once for 64 of its tokens",
     .op = ExpertLinearArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .declines = ragged_width_declines,
     .cost = tiled_cost<false>},

    {.name = "attention_mfma_decode",
     .summary = "splits the context, and reads the cache straight into MFMA operands",
     .op = AttentionArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 17 << 10,
     .max_tokens = 1,
     .declines = head_size_declines,
     .workspace_bytes = mfma_decode_workspace,
     .cost = linear_in_tokens<10>},
    {.name = "attention_mfma",
     .summary = "flash attention a KV block at a time, with the next one on its way",
     .op = AttentionArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 64 << 10,
     .declines = head_size_declines,
     .cost = linear_in_tokens<60>},
    {.name = "gated_delta_mfma",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = GatedDeltaArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 59 << 10,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_tokens<40>},
};

}  // namespace

std::span<const KernelInfo> hip_kernels() {
  static const auto kernels = gpu_catalog(DeviceKind::hip, {kCdnaKernels});
  return kernels;
}

}  // namespace nybble
