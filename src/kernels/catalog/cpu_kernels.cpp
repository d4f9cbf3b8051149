#include <algorithm>

#include "base/error.h"
#include "kernels/catalog/catalog.h"
#include "kernels/catalog/cpu_panels.h"
#include "kernels/catalog/layouts.h"
#include "kernels/catalog/patch_scratch.h"

namespace nybble {
namespace {

std::optional<std::string> unless_in_panels(const Problem& problem) {
  const WeightFormat& format = problem.weight().format;
  int multiple = format.element == Element::e2m1 ? kNvfp4Group : 8;
  if (format.element == Element::u4) multiple = kInt4GroupMultiple;
  if (format.element == Element::e2m1 ? format.group_size != kNvfp4Group
                                      : format.group_size % multiple != 0) {
    return format_text("it does not read scales for groups of {}", format.group_size);
  }
  if (problem.weight().size_k % multiple != 0) {
    return format_text("{} columns are not a multiple of {}", problem.weight().size_k, multiple);
  }
  return std::nullopt;
}

std::optional<std::string> unless_table(const Problem& problem) {
  if (!cpu::has_group_headers(problem.weight().format)) return unless_in_panels(problem);
  return format_text("it does not read {} tables", format_name(problem.weight().format));
}

std::optional<std::string> unless_four_bits(const Problem& problem) {
  const Element element = problem.weight().format.element;
  if (element != Element::e2m1 && element != Element::u4) return "it reads only 4-bit weights";
  return unless_in_panels(problem);
}

size_t converted_wave(const Problem& problem, const LaunchSize& size,
                      const DeviceInfo& /*device*/) {
  return std::min(size.num_tokens * problem.route().slots(), cpu::kWaveAssignments) *
         cpu::converted_row_bytes(problem.weight());
}

size_t converted_input(const Problem& problem, const LaunchSize& size,
                       const DeviceInfo& /*device*/) {
  return size.num_tokens * cpu::converted_row_bytes(problem.weight());
}

size_t key_blocks(const Problem& /*problem*/, const LaunchSize& size,
                  const DeviceInfo& /*device*/) {
  return ceil_div(size.num_tokens, CpuKeyBlock::kKeys) * sizeof(CpuKeyBlock);
}

// Microseconds, from the weights that a Zen 2 core dequantizes, and multiplies, in one.
template <int kDequantized, int kMultiplied>
double linear_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const double weights = 1.0 * problem.weight().size_n() * problem.weight().size_k;
  return weights * (1.0 / kDequantized + 1.0 * num_tokens / kMultiplied) / device.num_sms;
}

constexpr KernelInfo kCpuKernels[] = {
    {.name = "embed",
     .summary = "gathers rows from the panels",
     .op = EmbedArgs::kOp,
     .layout = Layout::cpu_panels,
     .declines = unless_table},
    {.name = "norm", .summary = "RMS norm", .op = NormArgs::kOp},
    {.name = "add_norm", .summary = "RMS norm and the sum, in FP32", .op = AddNormArgs::kOp},
    {.name = "scale", .summary = "element by element", .op = ScaleArgs::kOp},
    {.name = "state_space", .summary = "token by token in FP32", .op = StateSpaceArgs::kOp},
    {.name = "update_streams", .summary = "the sum and RMS norms", .op = UpdateStreamsArgs::kOp},
    {.name = "silu", .summary = "element by element", .op = SiluArgs::kOp},
    {.name = "mix_streams", .summary = "element by element", .op = MixStreamsArgs::kOp},
    {.name = "gate_streams", .summary = "a stream at a time", .op = GateStreamsArgs::kOp},
    {.name = "ngram_embed", .summary = "reads rows where they lie", .op = NgramEmbedArgs::kOp},
    {.name = "dilated_conv", .summary = "element by element", .op = DilatedConvArgs::kOp},
    {.name = "index_cache", .summary = "a head at a time", .op = IndexCacheArgs::kOp},
    {.name = "select_groups",
     .summary = "FP32 scores, and a partial sort",
     .op = SelectGroupsArgs::kOp},
    {.name = "sparse_attention",
     .summary = "attention, on each query's own tokens",
     .op = SparseAttentionArgs::kOp},
    {.name = "attend_depth", .summary = "a row at a time", .op = AttendDepthArgs::kOp},
    {.name = "gate_messages", .summary = "a row at a time", .op = GateMessagesArgs::kOp},
    {.name = "short_conv", .summary = "element by element", .op = ShortConvArgs::kOp},
    {.name = "convolve_heads", .summary = "a head at a time", .op = ConvolveHeadsArgs::kOp},
    {.name = "relative_attention",
     .summary = "attention, with each score's bias in FP32",
     .op = RelativeAttentionArgs::kOp},
    {.name = "all_reduce", .summary = "FP32 sums in rank order", .op = AllReduceArgs::kOp},
    {.name = "all_gather", .summary = "plain copies", .op = AllGatherArgs::kOp},
    {.name = "linear_plain",
     .summary = "plain loops, with no special instruction",
     .op = LinearArgs::kOp,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels},
    {.name = "linear_f32",
     .summary = "weights dequantized exactly, FP32 multiply-adds",
     .op = LinearArgs::kOp,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels,
     .workspace_bytes = converted_input,
     .cost = linear_cost<10'000, 35'000>},
    {.name = "linear_int8",
     .summary = "exact 4-bit weights, activations in int8 groups of 16",
     .op = LinearArgs::kOp,
     .layout = Layout::cpu_panels,
     .matrix_unit = MatrixUnit::int8,
     .activation_bits = 8,
     .declines = unless_four_bits,
     .workspace_bytes = converted_input,
     .cost = linear_cost<42'000, 47'000>},
    {.name = "swiglu", .summary = "a gated activation", .op = SwigluArgs::kOp},
    {.name = "rope_cache",
     .summary = "head norms, rotation and the cache write",
     .op = RopeCacheArgs::kOp},
    {.name = "attention", .summary = "online softmax, a page at a time", .op = AttentionArgs::kOp},
    {.name = "gated_delta", .summary = "the recurrent form in FP32", .op = GatedDeltaArgs::kOp},
    {.name = "sample", .summary = "selection without sorting", .op = SampleArgs::kOp},
    {.name = "rearrange", .summary = "gathers and scales columns", .op = RearrangeArgs::kOp},
    {.name = "route",
     .summary = "top experts by insertion, and a counting sort",
     .op = RouteArgs::kOp},
    {.name = "fetch_experts", .summary = "plain copies", .op = FetchExpertsArgs::kOp},
    {.name = "expert_f32",
     .summary = "linear_f32 for each expert's tokens",
     .op = ExpertLinearArgs::kOp,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels,
     .workspace_bytes = converted_wave},
    {.name = "combine", .summary = "adds the experts' shares in FP32", .op = CombineArgs::kOp},
    {.name = "delta_rule_recurrent", .summary = "token by token in FP32", .op = DeltaRuleArgs::kOp},
    {.name = "solve_tril_plain",
     .summary = "forward substitution in FP32",
     .op = SolveTrilArgs::kOp},
    {.name = "gated_delta_verify",
     .summary = "gated_delta on a copy of the state, with a log",
     .op = GatedDeltaVerifyArgs::kOp},
    {.name = "prepare_step", .summary = "expands spans into tokens", .op = PrepareArgs::kOp},
    {.name = "accept_drafts", .summary = "compares drafts with samples", .op = AcceptArgs::kOp},
    {.name = "advance_drafts", .summary = "sets up the next draft step", .op = AdvanceArgs::kOp},
    {.name = "draft_input", .summary = "three RMS norms", .op = DraftInputArgs::kOp},
    {.name = "prepare_block",
     .summary = "lays out a drafter's blocks",
     .op = PrepareBlockArgs::kOp},
    {.name = "round_rows", .summary = "element by element", .op = RoundRowsArgs::kOp},
    {.name = "block_conv", .summary = "element by element", .op = BlockConvArgs::kOp},
    {.name = "top_tokens", .summary = "by insertion", .op = TopTokensArgs::kOp},
    {.name = "choose_drafts", .summary = "a sequence at a time", .op = ChooseDraftsArgs::kOp},
    {.name = "patchify", .summary = "element by element", .op = PatchifyArgs::kOp},
    {.name = "layer_norm", .summary = "three passes in FP32", .op = LayerNormArgs::kOp},
    {.name = "norm_heads", .summary = "a head at a time", .op = NormHeadsArgs::kOp},
    {.name = "pool_patches", .summary = "element by element", .op = PoolPatchesArgs::kOp},
    {.name = "widen_rows", .summary = "element by element", .op = WidenRowsArgs::kOp},
    {.name = "gelu", .summary = "element by element", .op = GeluArgs::kOp},
    {.name = "patch_attention",
     .summary = "online softmax, a head at a time",
     .op = PatchAttentionArgs::kOp,
     .workspace_bytes = key_blocks},
};

}  // namespace

std::span<const KernelInfo> cpu_kernels() { return kCpuKernels; }

size_t cpu_panels_bytes(const WeightDesc& desc) {
  return cpu::panel_bytes(desc) * cpu::panel_count(desc) * desc.experts;
}

}  // namespace nybble
