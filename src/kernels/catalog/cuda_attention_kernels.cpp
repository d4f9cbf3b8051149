// The CUDA kernels for attention: dense, sparse, with a relative bias, and in a vision tower.
#include <algorithm>

#include "base/error.h"
#include "kernels/catalog/cuda_kernels.h"
#include "kernels/catalog/gpu_portable_kernels.h"
#include "kernels/catalog/sparse_geometry.h"

namespace nybble {
namespace {

using Reason = std::optional<std::string>;

size_t decode_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device) {
  const AttentionShape& shape = problem.as<AttentionProblem>().shape;
  return std::max(DecodeSplits::bytes(shape, size.sequences, device.num_sms),
                  DraftSplits::bytes(shape, size.sequences, device.num_sms));
}

Reason decode_wgmma_declines(const Problem& problem) {
  const AttentionShape& shape = problem.as<AttentionProblem>().shape;
  if (shape.kv_format != kFp8Kv) return "it takes an FP8 cache";
  if (shape.head_dim == 128 || shape.head_dim == 256) return std::nullopt;
  return format_text("it takes heads of 128 or 256, and these have {}", shape.head_dim);
}

size_t prefill_workspace(const Problem& problem, const LaunchSize&, const DeviceInfo& device) {
  return PrefillSplits::bytes(problem.as<AttentionProblem>().shape, device.num_sms);
}

Reason wide_attention_declines(const Problem& problem) {
  const AttentionShape& shape = problem.as<AttentionProblem>().shape;
  if (shape.head_dim != WideSplits::kHeadDim) {
    return format_text("it takes heads of {}, and these have {}", WideSplits::kHeadDim,
                       shape.head_dim);
  }
  if (shape.kv_format == kNvfp4Kv) return "it takes a BF16 or FP8 cache";
  if (shape.sinks || shape.gated) return "it lacks attention sinks and gates";
  if (!shape.causal) return "it takes causal attention alone";
  return std::nullopt;
}

Reason wide_wgmma_declines(const Problem& problem) {
  if (auto reason = wide_attention_declines(problem)) return reason;
  if (problem.as<AttentionProblem>().shape.kv_format == kFp8Kv) return std::nullopt;
  return "it takes an FP8 cache";
}

size_t wide_workspace(const Problem&, const LaunchSize&, const DeviceInfo& device) {
  return WideSplits::bytes(device.num_sms);
}

size_t widened_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device) {
  return WidenedScratch::bytes(problem.as<AttentionProblem>().shape, size, device.num_sms);
}

Reason relative_declines(const Problem& problem) {
  const int size = problem.as<RelativeAttentionProblem>().shape.attention.head_dim;
  if (size == kTunedRelativeHeadDim) return std::nullopt;
  return format_text("it takes heads of {}, and these have {}", kTunedRelativeHeadDim, size);
}

template <auto kOfDense>
size_t relative_workspace(const Problem& problem, const LaunchSize& size,
                          const DeviceInfo& device) {
  return kOfDense(AttentionProblem{problem.as<RelativeAttentionProblem>().shape.attention}, size,
                  device);
}

constexpr KernelInfo kCudaAttentionKernels[] = {
    {.name = "attention_decode",
     .summary = "splits the context among blocks, whose warps each stream their own tokens",
     .op = AttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 99 << 10,
     .max_tokens = 1,
     .declines = head_size_declines,
     .workspace_bytes = decode_workspace,
     .cost = linear_in_tokens<10>},
    {.name = "attention_decode_wgmma",
     .summary = "attention_decode, but drafts convert the cache once for 64 queries, for wgmma",
     .op = AttentionArgs::kOp,
     .needs = kWgmma | kTma,
     .shared_bytes = 227 << 10,
     .max_tokens = 1,
     .declines = decode_wgmma_declines,
     .workspace_bytes = decode_workspace,
     .cost = linear_in_tokens<9>},
    {.name = "attention_mma",
     .summary = "flash attention over the KV blocks, 32 tokens at a time",
     .op = AttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 96 << 10,
     .declines = head_size_declines,
     .workspace_bytes = prefill_workspace,
     .cost = linear_in_tokens<60>},
    {.name = "attention_mma_fp8",
     .summary = "rounds queries and softmax weights to FP8, and multiplies the cache as it is",
     .op = AttentionArgs::kOp,
     .needs = kFp8Mma,
     .shared_bytes = 64 << 10,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = kMinFp8AttentionTokens,
     .declines = fp8_attention_declines,
     .workspace_bytes = prefill_workspace,
     .cost = linear_in_tokens<45>},
    {.name = "attention_wide",
     .summary = "flash attention in which four warps share each query, for decode too",
     .op = AttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = WideSplits::kSharedBytes,
     .declines = wide_attention_declines,
     .workspace_bytes = wide_workspace,
     .cost = linear_in_tokens<60>},
    {.name = "attention_wide_wgmma",
     .summary = "flash attention in which two warpgroups share each query, for decode too",
     .op = AttentionArgs::kOp,
     .needs = kWgmma | kTma,
     .shared_bytes = 227 << 10,
     .declines = wide_wgmma_declines,
     .workspace_bytes = wide_workspace,
     .cost = linear_in_tokens<30>},
    {.name = "attention_wgmma",
     .summary = "flash attention over the KV blocks, with one loading and two computing warpgroups",
     .op = AttentionArgs::kOp,
     .needs = kWgmma,
     .shared_bytes = 225 << 10,
     .declines = prefill_attention_declines,
     .workspace_bytes = widened_workspace,
     .cost = linear_in_tokens<30>},

    {.name = "select_groups_mma",
     .summary = "a warp scores groups for 8 queries, and a radix selection follows",
     .op = SelectGroupsArgs::kOp,
     .needs = kMmaSync,
     .declines = GroupScores::mma_declines,
     .workspace_bytes = GroupScores::workspace,
     .cost = linear_in_tokens<10>},
    {.name = "sparse_attention_mma",
     .summary =
         "gathers each query's groups, or for a prompt with a short context masks attention_mma",
     .op = SparseAttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 99 << 10,
     .declines = SparseSplits::declines,
     .workspace_bytes = MaskedPrefill::workspace<prefill_workspace, MaskedPrefill::kMmaContext>,
     .cost = linear_in_tokens<10>},
    {.name = "sparse_attention_wgmma",
     .summary = "masks attention_wgmma, or for a long context gathers each query's groups",
     .op = SparseAttentionArgs::kOp,
     .needs = kWgmma,
     .shared_bytes = 225 << 10,
     .min_tokens = MaskedPrefill::kMinQueries,
     .declines = SparseSplits::declines,
     .workspace_bytes = MaskedPrefill::workspace<widened_workspace, MaskedPrefill::kWgmmaContext>,
     .cost = linear_in_tokens<5>},
    {.name = "relative_attention_decode",
     .summary = "attention_decode, with one more product for each 16 tokens' biases",
     .op = RelativeAttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 99 << 10,
     .max_tokens = 1,
     .declines = relative_declines,
     .workspace_bytes = relative_workspace<decode_workspace>,
     .cost = linear_in_tokens<10>},
    {.name = "relative_attention_mma",
     .summary = "attention_mma, whose warps compute their biases on tensor cores",
     .op = RelativeAttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 76 << 10,
     .declines = relative_declines,
     .workspace_bytes = relative_workspace<prefill_workspace>,
     .cost = linear_in_tokens<60>},
    {.name = "relative_attention_wgmma",
     .summary = "attention_wgmma, whose warps compute their biases on tensor cores",
     .op = RelativeAttentionArgs::kOp,
     .needs = kWgmma,
     .shared_bytes = 225 << 10,
     .declines = relative_declines,
     .workspace_bytes = relative_workspace<widened_workspace>,
     .cost = linear_in_tokens<30>},
    {.name = "patch_attention_mma",
     .summary = "flash attention on packed heads, with 32 queries in each warp",
     .op = PatchAttentionArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 40 << 10,
     .workspace_bytes = patch_workspace,
     .cost = linear_in_tokens<60>},
    {.name = "patch_attention_wgmma",
     .summary = "flash attention on packed heads, whose warpgroups hide each other's softmax",
     .op = PatchAttentionArgs::kOp,
     .needs = kWgmma | kTma,
     .shared_bytes = 201 << 10,
     .workspace_bytes = patch_workspace,
     .cost = linear_in_tokens<30>},

};

}  // namespace

std::span<const KernelInfo> cuda_attention_kernels() { return kCudaAttentionKernels; }

}  // namespace nybble
