// The kernels of AMD GPUs. None has been timed: the GEMMs' costs are computed from published rates,
// and the others' only put them in order.
#include <algorithm>
#include <cmath>

#include "kernels/catalog/gpu_portable_kernels.h"
#include "kernels/catalog/gpu_rates.h"
#include "kernels/catalog/hip_geometry.h"

namespace nybble {
namespace {

// Microseconds in which a compute unit's matrix cores multiply an MMA tile by 16 tokens.
double mma_tile_time(const Problem& problem, const DeviceInfo& device) {
  return 2.0 * kMmaRows * 16 * problem.weight().size_k * device.num_sms / rates(device).bf16;
}

double total_time(const Problem& problem, const ExpertLoad& load, double compute_time,
                  const DeviceInfo& device) {
  return kLaunchMicroseconds + std::max(compute_time, load.experts * read_time(problem, device));
}

// Each wave loads the input for itself. Beyond this, that is more bytes than its weights.
int direct_token_limit(const Problem& problem, const DeviceInfo& device) {
  const int each = 4 * words_per_vec8(tile_code(problem.weight().format));
  if (problem.is<LinearProblem>())
    return each * direct_mma_tiles(problem.weight(), 1, device.num_sms);
  return each * problem.route().experts() / problem.route().slots();
}

// Loading both operands for every product holds it to about half the matrix cores' rate.
double direct_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, num_tokens);
  const double tiles = load.experts * count_mma_tiles(problem.weight()) / device.num_sms;
  return total_time(problem, load, 1.6 * std::max(tiles, 2.0) * mma_tile_time(problem, device),
                    device);
}

Fusions fuses_mixture(const Problem& problem, const Neighbors& neighbors, int num_tokens,
                      const DeviceInfo&) {
  if (neighbors.down == nullptr || num_tokens > kMixtureTokens ||
      !is_plain_mixture(problem, *neighbors.down))
    return {};
  const WeightDesc& down = neighbors.down->weight;
  return {.moe =
              tile_code(down.format) == tile_code(problem.weight().format) && down.size_k % 8 == 0};
}

// Its barriers are taken to cost a microsecond, and quantizing and reducing a launch each.
template <bool kFp8>
double tiled_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight();
  const ExpertLoad load = expert_load(problem, num_tokens);
  const int groups =
      kFp8 ? TiledBlocks::kMaxGroups : TiledBlocks::groups_for(static_cast<int>(load.num_tokens));
  const TiledBlocks plan = problem.is<LinearProblem>()
                               ? TiledBlocks(weight, groups, num_tokens, device.num_sms)
                               : TiledBlocks(weight, groups);
  const double blocks = load.experts * std::ceil(load.num_tokens / (16 * groups)) * plan.row_blocks;
  const double tiles = std::max(1.0 / plan.splits, blocks / device.num_sms) * groups *
                       TiledBlocks::mma_tiles(tile_code(weight.format), groups);
  return 1 + kLaunchMicroseconds * (int{kFp8} + int{plan.splits > 1}) +
         total_time(problem, load, (kFp8 ? 0.7 : 1.2) * tiles * mma_tile_time(problem, device),
                    device);
}

template <bool kFp8>
size_t tiled_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device) {
  return TiledBlocks::scratch_bytes(device.num_sms) +
         (kFp8 ? size_t{1} * size.num_tokens * problem.weight().size_k : 0);
}

// Dequantizing a weight takes about as many instructions as four tokens' products with it.
double dot_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, num_tokens);
  const int each = dot_tokens(static_cast<int>(load.num_tokens));
  const double passes = load.experts * std::ceil(load.num_tokens / each);
  return total_time(problem, load, passes * flops(problem, each + 4) / rates(device).bf16, device);
}

size_t dot_attention_workspace(const Problem& problem, const LaunchSize&,
                               const DeviceInfo& device) {
  return DotSplits::bytes(problem.as<AttentionProblem>().shape, device.num_sms);
}

size_t mfma_decode_workspace(const Problem& problem, const LaunchSize& size,
                             const DeviceInfo& device) {
  const AttentionShape& shape = problem.as<AttentionProblem>().shape;
  return std::max(MfmaDecodeSplits::bytes(shape, size.sequences, device.num_sms),
                  DraftSplits::bytes(shape, size.sequences, device.num_sms));
}

constexpr KernelInfo kCdnaKernels[] = {
    {.name = "linear_mfma_direct",
     .summary = "reads the packed weights straight into registers, and dequantizes them there",
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .token_limit = direct_token_limit,
     .declines = ragged_width_declines,
     .cost = direct_cost},
    {.name = "linear_mfma_tiled",
     .summary = "dequantizes the packed weights in registers, once for up to 64 tokens in the LDS",
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .min_tokens = 5,
     .declines = ragged_width_declines,
     .workspace_bytes = tiled_workspace<false>,
     .cost = tiled_cost<false>},
    {.name = "linear_mfma_fp8",
     .summary = "quantizes the input with the checkpoint's scale for the FP8 units",
     .needs = kMfma | kFp8Units,
     .shared_bytes = 18 << 10,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = 17,
     .declines = static_fp8_declines,
     .workspace_bytes = tiled_workspace<true>,
     .cost = tiled_cost<true>},
    {.name = "expert_mfma_direct",
     .summary = "reads each chosen expert's packed weights straight into registers",
     .op = ExpertLinearArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 18 << 10,
     .token_limit = direct_token_limit,
     .fuses = fuses_mixture,
     .declines = ragged_width_declines,
     .cost = direct_cost},
    {.name = "expert_mfma_tiled",
     .summary =
         "dequantizes an expert's packed weights in registers, once for up to 64 of its tokens",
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
    {.name = "attention_mfma_fp8",
     .summary = "rounds queries and softmax weights to FP8, and multiplies the cache as it is",
     .op = AttentionArgs::kOp,
     .needs = kMfma | kFp8Units,
     .shared_bytes = 32 << 10,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = kMinFp8AttentionTokens,
     .declines = fp8_attention_declines,
     .cost = linear_in_tokens<45>},
    {.name = "patch_attention_mfma",
     .summary = "flash attention that reads packed heads straight into MFMA operands",
     .op = PatchAttentionArgs::kOp,
     .needs = kMfma,
     .workspace_bytes = patch_workspace,
     .cost = linear_in_tokens<60>},

    {.name = "gated_delta_mfma",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = GatedDeltaArgs::kOp,
     .needs = kMfma,
     .shared_bytes = 59 << 10,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_tokens<40>},
};

constexpr KernelInfo kRdnaKernels[] = {
    {.name = "linear_dot",
     .summary =
         "reads the packed weights straight into registers, for dot products with 8 tokens at most",
     .needs = kDotProducts,
     .declines = ragged_width_declines,
     .cost = dot_cost},
    {.name = "expert_dot",
     .summary = "linear_dot for each chosen expert",
     .op = ExpertLinearArgs::kOp,
     .needs = kDotProducts,
     .fuses = fuses_mixture,
     .declines = ragged_width_declines,
     .cost = dot_cost},
    {.name = "attention_dot",
     .summary = "splits each token's context, and reads the cache once for up to 8 query heads",
     .op = AttentionArgs::kOp,
     .needs = kDotProducts,
     .declines = head_size_declines,
     .workspace_bytes = dot_attention_workspace,
     .cost = linear_in_tokens<10>},
};

}  // namespace

std::span<const KernelInfo> hip_kernels() {
  static const auto kernels = gpu_catalog(DeviceKind::hip, {kCdnaKernels, kRdnaKernels});
  return kernels;
}

}  // namespace nybble
