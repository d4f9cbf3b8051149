// Costs are computed from the GPUs' published rates, for one compute unit. None has been timed.
#include "kernels/catalog/cdna_linear_kernels.h"

#include <algorithm>
#include <cmath>

#include "kernels/catalog/cdna_tiles.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

constexpr double kLaunchMicroseconds = 4;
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
  return kLaunchMicroseconds +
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
  return (kFp8 ? kLaunchMicroseconds : 0) +
         total_time(problem, load, (kFp8 ? 0.75 : 1.3) * tiles * mma_tile_time(problem, device),
                    device);
}

size_t fp8_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return size_t{1} * size.num_tokens * problem.weight().size_k;
}

constexpr KernelInfo mfma_kernel(KernelInfo kernel) {
  kernel.device = DeviceKind::hip;
  kernel.needs |= kMfma;
  kernel.layout = Layout::cdna_tiles;
  if (kernel.matrix_unit == MatrixUnit::none) kernel.matrix_unit = MatrixUnit::bf16;
  return kernel;
}

constexpr size_t kDirectSharedBytes = 18 << 10;
constexpr size_t kTiledSharedBytes = 18 << 10;

constexpr KernelInfo kCdnaLinearKernels[] = {
    mfma_kernel(
        {.name = "linear_mfma_direct",
         .summary = "reads the packed weights straight into registers, and dequantizes them there",
         .op = LinearArgs::kOp,
         .shared_bytes = kDirectSharedBytes,
         .declines = ragged_width_declines,
         .cost = direct_cost}),
    mfma_kernel(
        {.name = "linear_mfma_tiled",
         .summary = "dequantizes the packed weights in registers, once for 64 tokens in the LDS",
         .op = LinearArgs::kOp,
         .shared_bytes = kTiledSharedBytes,
         .min_tokens = 17,
         .declines = ragged_width_declines,
         .cost = tiled_cost<false>}),
    mfma_kernel({.name = "linear_mfma_fp8",
                 .summary = "quantizes the input with the checkpoint's scale for the FP8 units",
                 .op = LinearArgs::kOp,
                 .needs = kFp8Units,
                 .shared_bytes = kTiledSharedBytes,
                 .matrix_unit = MatrixUnit::fp8,
                 .activation_bits = 8,
                 .min_tokens = 17,
                 .declines = static_fp8_declines,
                 .workspace_bytes = fp8_workspace,
                 .cost = tiled_cost<true>}),
    mfma_kernel({.name = "expert_mfma_direct",
                 .summary = "reads each chosen expert's packed weights straight into registers",
                 .op = ExpertLinearArgs::kOp,
                 .shared_bytes = kDirectSharedBytes,
                 .declines = ragged_width_declines,
                 .cost = direct_cost}),
    mfma_kernel(
        {.name = "expert_mfma_tiled",
         .summary =
             "dequantizes an expert's packed weights in registers, once for 64 of its tokens",
         .op = ExpertLinearArgs::kOp,
         .shared_bytes = kTiledSharedBytes,
         .declines = ragged_width_declines,
         .cost = tiled_cost<false>}),
};

}  // namespace

std::span<const KernelInfo> cdna_linear_kernels() { return kCdnaLinearKernels; }

}  // namespace nybble
