#include "kernels/catalog/gpu_portable_kernels.h"

#include <cmath>
#include <ranges>

#include "base/error.h"
#include "device/communicator.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/patch_scratch.h"
#include "kernels/catalog/sparse_geometry.h"

namespace nybble {
namespace {

size_t sample_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return SampleScratch(size.num_tokens, problem.as<SampleProblem>().width).bytes;
}

size_t top_tokens_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return 4 * TopTokensScratch::array_bytes(problem.as<TopTokensProblem>().shape, size.num_tokens);
}

// The outputs, before their norm.
size_t verify_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return sizeof(float) * size.num_tokens * problem.as<GatedDeltaVerifyProblem>().shape.value_heads *
         kDeltaHeadDim;
}

// A token takes 0.25 us, and a third more for each further quarter of a head that an SM has. On
// CDNA an instruction takes longer.
double recurrence_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const int quarters =
      ceil_div(4 * problem.as<GatedDeltaProblem>().shape.value_heads, device.num_sms);
  return 6 + ((device.features & kMfma) != 0 ? 0.5 : 0.25) * (2 + quarters) / 3 * num_tokens;
}

size_t route_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return route_scratch_bytes(size.num_tokens, problem.route());
}

// A row of FP32 for each token: the convolution's channels, and each head's step.
size_t state_space_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return sizeof(float) * size.num_tokens *
         state_space_scratch_stride(problem.as<StateSpaceProblem>().shape);
}

size_t fetch_workspace(const Problem&, const LaunchSize&, const DeviceInfo&) {
  return sizeof(ExpertFetches);
}

// NCCL's manual warns of deadlocks where one process has its calls in graphs on several GPUs. No
// default has a graph of this many tokens.
constexpr int kMinLibraryTokens = 257;

// The rows in BF16.
size_t message_bytes(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return sizeof(Bf16) * size.num_tokens * problem.as<AllReduceProblem>().width;
}

// These two costs are guesses for 16 lanes of PCIe 4.0, and not fitted to any measurement.
double bus_microseconds(const Problem& problem, int num_tokens) {
  return static_cast<double>(message_bytes(problem, {num_tokens}, {})) / 25e3;
}

// Through the host, it sends a message and then reads each other rank's.
double one_shot_cost(const Problem& problem, int num_tokens, const DeviceInfo&) {
  return 8 + problem.as<AllReduceProblem>().ranks * bus_microseconds(problem, num_tokens);
}

// A ring sends and receives at once.
double ring_cost(const Problem& problem, int num_tokens, const DeviceInfo&) {
  const double ranks = problem.as<AllReduceProblem>().ranks;
  return 30 + 5 * ranks + 2 * (ranks - 1) / ranks * bus_microseconds(problem, num_tokens);
}

// A block needs a whole row for that.
Fusions fuses_norm_in_lane(const Problem& problem, const Neighbors& neighbors, int,
                           const DeviceInfo&) {
  return {.norm = neighbors.norm && message_bytes(problem, {}, {}) <= kHalfLaneBytes};
}

}  // namespace

std::vector<KernelInfo> gpu_catalog(DeviceKind device,
                                    std::initializer_list<std::span<const KernelInfo>> tuned) {
  const Layout layout = device == DeviceKind::hip ? Layout::cdna_tiles : Layout::gpu_tiles;
  std::vector<KernelInfo> kernels = {
      {.name = "embed",
       .summary = "gathers rows from the packed table",
       .op = EmbedArgs::kOp,
       .layout = layout},
      {.name = "norm", .summary = "a block per row", .op = NormArgs::kOp},
      {.name = "add_norm", .summary = "a block per row", .op = AddNormArgs::kOp},
      {.name = "scale", .summary = "element by element", .op = ScaleArgs::kOp},
      {.name = "all_reduce_one_shot",
       .summary = "every rank reads every other's rows, from peer memory or pinned host memory",
       .op = AllReduceArgs::kOp,
       .fuses = fuses_norm_in_lane,
       .cost = one_shot_cost},
      {.name = "all_reduce_nccl",
       .summary = "NCCL's or RCCL's sum, between a kernel that rounds and one that adds",
       .op = AllReduceArgs::kOp,
       .min_tokens = kMinLibraryTokens,
       .fuses = fuses_norm,
       .workspace_bytes = message_bytes,
       .cost = ring_cost},
      {.name = "all_gather",
       .summary = "every rank reads every other's columns, as all_reduce_one_shot does",
       .op = AllGatherArgs::kOp},
      {.name = "swiglu", .summary = "element by element", .op = SwigluArgs::kOp},
      {.name = "rearrange", .summary = "element by element", .op = RearrangeArgs::kOp},
      {.name = "rope_cache", .summary = "a wave per head", .op = RopeCacheArgs::kOp},
      {.name = "sample",
       .summary = "a block per row, with no sort",
       .op = SampleArgs::kOp,
       .workspace_bytes = sample_workspace},
      {.name = "route",
       .summary = "a wave per token, and a sort by counting bits",
       .op = RouteArgs::kOp,
       .workspace_bytes = route_workspace},
      {.name = "fetch_experts",
       .summary = "one block updates the cache's table, and then many read host memory",
       .op = FetchExpertsArgs::kOp,
       .workspace_bytes = fetch_workspace},
      {.name = "combine", .summary = "a thread per token and 8 columns", .op = CombineArgs::kOp},
      {.name = "gated_delta_verify",
       .summary = "commits the accepted tokens, then runs the drafts, with the state in registers",
       .op = GatedDeltaVerifyArgs::kOp,
       .workspace_bytes = verify_workspace},
      {.name = "prepare_step", .summary = "a block per sequence", .op = PrepareArgs::kOp},
      {.name = "accept_drafts", .summary = "a thread per sequence", .op = AcceptArgs::kOp},
      {.name = "advance_drafts", .summary = "a thread per sequence", .op = AdvanceArgs::kOp},
      {.name = "draft_input", .summary = "a block per half row", .op = DraftInputArgs::kOp},
      {.name = "prepare_block", .summary = "a thread per token", .op = PrepareBlockArgs::kOp},
      {.name = "round_rows", .summary = "element by element", .op = RoundRowsArgs::kOp},
      {.name = "block_conv", .summary = "element by element", .op = BlockConvArgs::kOp},
      {.name = "top_tokens",
       .summary = "each wave keeps the best of a part, until one part is left",
       .op = TopTokensArgs::kOp,
       .workspace_bytes = top_tokens_workspace},
      {.name = "choose_drafts", .summary = "a block per sequence", .op = ChooseDraftsArgs::kOp},
      {.name = "patchify", .summary = "a block per patch", .op = PatchifyArgs::kOp},
      {.name = "layer_norm", .summary = "a wave per row", .op = LayerNormArgs::kOp},
      {.name = "norm_heads", .summary = "a head at a time", .op = NormHeadsArgs::kOp},
      {.name = "pool_patches", .summary = "element by element", .op = PoolPatchesArgs::kOp},
      {.name = "widen_rows", .summary = "element by element", .op = WidenRowsArgs::kOp},
      {.name = "gelu", .summary = "element by element", .op = GeluArgs::kOp},
      {.name = "linear_plain",
       .summary = "FP32 multiply-adds on the packed weights",
       .op = LinearArgs::kOp,
       .layout = layout},
      {.name = "expert_plain",
       .summary = "FP32 multiply-adds on the packed weights",
       .op = ExpertLinearArgs::kOp,
       .layout = layout},
      {.name = "attention_plain",
       .summary = "a wave per query and head, in FP32",
       .op = AttentionArgs::kOp},
      {.name = "patch_attention_plain",
       .summary = "a thread per query and head, in FP32",
       .op = PatchAttentionArgs::kOp,
       .workspace_bytes = patch_workspace},
      {.name = "gated_delta_recurrent",
       .summary = "the convolution, and then token by token with the state in registers",
       .op = GatedDeltaArgs::kOp,
       .saves_snapshots = true,
       .cost = recurrence_cost},
      {.name = "state_space_recurrent",
       .summary = "the convolution, then token by token with the state in registers, then the norm",
       .op = StateSpaceArgs::kOp,
       .workspace_bytes = state_space_workspace},
      {.name = "update_streams",
       .summary = "a block per token and stream",
       .op = UpdateStreamsArgs::kOp},
      {.name = "silu", .summary = "element by element", .op = SiluArgs::kOp},
      {.name = "mix_streams",
       .summary = "a thread per token and 8 columns",
       .op = MixStreamsArgs::kOp},
      {.name = "gate_streams",
       .summary = "a block per token and stream",
       .op = GateStreamsArgs::kOp},
      {.name = "ngram_embed",
       .summary = "hashes the tokens, and has the host read their rows",
       .op = NgramEmbedArgs::kOp},
      {.name = "dilated_conv",
       .summary = "a thread per 8 channels of 16 tokens",
       .op = DilatedConvArgs::kOp},
      {.name = "index_cache", .summary = "a wave per head", .op = IndexCacheArgs::kOp},
      {.name = "select_groups_plain",
       .summary = "FP32 scores, a thread per group, and a radix selection",
       .op = SelectGroupsArgs::kOp,
       .workspace_bytes = GroupScores::workspace},
      {.name = "sparse_attention_plain",
       .summary = "a wave per query and head, in FP32",
       .op = SparseAttentionArgs::kOp},
      {.name = "attend_depth", .summary = "a block per token and read", .op = AttendDepthArgs::kOp},
      {.name = "gate_messages",
       .summary = "a block per token and gate",
       .op = GateMessagesArgs::kOp},
      {.name = "short_conv",
       .summary = "a thread per 4 channels of 8 tokens",
       .op = ShortConvArgs::kOp},
      {.name = "convolve_heads",
       .summary = "16 lanes per token and head",
       .op = ConvolveHeadsArgs::kOp},
      {.name = "relative_attention_plain",
       .summary = "a wave per query and head, in FP32",
       .op = RelativeAttentionArgs::kOp},
      {.name = "delta_rule_recurrent",
       .summary = "token by token in FP32, with the state in registers",
       .op = DeltaRuleArgs::kOp,
       .cost = linear_in_tokens<2, 1>},
      {.name = "solve_tril_plain",
       .summary = "forward substitution in FP32, a thread per column",
       .op = SolveTrilArgs::kOp},
  };
  for (KernelInfo kernel : std::views::join(tuned)) {
    const bool gemm = kernel.op == LinearArgs::kOp || kernel.op == ExpertLinearArgs::kOp;
    if (gemm && kernel.layout == Layout::none) kernel.layout = layout;
    if (kernel.matrix_unit == MatrixUnit::none) kernel.matrix_unit = MatrixUnit::bf16;
    kernels.push_back(kernel);
  }
  for (KernelInfo& kernel : kernels) kernel.device = device;
  return kernels;
}

std::optional<std::string> ragged_width_declines(const Problem& problem) {
  if (problem.weight().size_k % 8 == 0) return std::nullopt;
  return "the weight's width is not a multiple of 8";
}

std::optional<std::string> static_fp8_declines(const Problem& problem) {
  if (problem.weight().format != kFp8Weights) {
    return format_text("it takes FP8 weights with an input scale, and these are {}",
                       format_name(problem.weight().format));
  }
  if (problem.weight().size_k % 16 != 0) return "the weight's width is not a multiple of 16";
  return std::nullopt;
}

std::optional<std::string> nvfp4_declines(const Problem& problem) {
  if (problem.weight().format.element == Element::e2m1) return std::nullopt;
  return format_text("it takes NVFP4 weights, and these are {}",
                     format_name(problem.weight().format));
}

bool is_plain_mixture(const Problem& gate_up, const ExpertLinearProblem& down) {
  const auto& first = gate_up.as<ExpertLinearProblem>();
  return takes_gate(first.activation) && !first.bias && !down.bias && !first.route.sigmoid &&
         !first.route.is_partial();
}

Fusions fuses_norm(const Problem&, const Neighbors& neighbors, int, const DeviceInfo&) {
  return {.norm = neighbors.norm};
}

std::optional<std::string> head_size_declines(const Problem& problem) {
  const int size = problem.as<AttentionProblem>().shape.head_dim;
  if (size == 64 || size == 128 || size == 256) return std::nullopt;
  return format_text("it takes heads of 64, 128 or 256, and these have {}", size);
}

std::optional<std::string> prefill_attention_declines(const Problem& problem) {
  if (!problem.as<AttentionProblem>().shape.causal) return "it takes causal attention alone";
  return head_size_declines(problem);
}

std::optional<std::string> fp8_attention_declines(const Problem& problem) {
  if (problem.as<AttentionProblem>().shape.kv_format != kFp8Kv) return "it takes an FP8 cache";
  return prefill_attention_declines(problem);
}

size_t delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return DeltaScratch(problem.as<GatedDeltaProblem>().shape, size.num_tokens,
                      std::min(size.sequences, size.num_tokens))
      .bytes;
}

size_t patch_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return PackedHeads(nullptr, problem.as<PatchAttentionProblem>().shape.heads, size.num_tokens)
      .bytes();
}

ExpertLoad expert_load(const Problem& problem, int tokens) {
  if (problem.is<LinearProblem>()) return {1, 1.0 * tokens};
  const RouteShape& shape = problem.route();
  double experts = shape.shared ? 1 : 0;
  if (shape.routed > 0) {
    experts += shape.routed * (1 - std::pow(1 - 1.0 * shape.top_k / shape.whole().routed, tokens));
  }
  return {experts, tokens * held_slots(shape) / experts};
}

}  // namespace nybble
