// The CPU's kernels. A token's result depends on its own inputs alone: on no other token, and not
// on how the work is divided among threads.
#pragma once

#include <string>

#include "kernels/cpu/threads.h"
#include "ops/ops.h"

namespace nybble::cpu {

void embed(const EmbedArgs& args, Workspace workspace, Threads& threads);
void norm(const NormArgs& args, Workspace workspace, Threads& threads);
void add_norm(const AddNormArgs& args, Workspace workspace, Threads& threads);
void scale(const ScaleArgs& args, Workspace workspace, Threads& threads);
void state_space(const StateSpaceArgs& args, Workspace workspace, Threads& threads);
void update_streams(const UpdateStreamsArgs& args, Workspace workspace, Threads& threads);
void silu_rows(const SiluArgs& args, Workspace workspace, Threads& threads);
void mix_streams(const MixStreamsArgs& args, Workspace workspace, Threads& threads);
void gate_streams(const GateStreamsArgs& args, Workspace workspace, Threads& threads);
void ngram_embed(const NgramEmbedArgs& args, Workspace workspace, Threads& threads);
void dilated_conv(const DilatedConvArgs& args, Workspace workspace, Threads& threads);
void index_cache(const IndexCacheArgs& args, Workspace workspace, Threads& threads);
void select_groups(const SelectGroupsArgs& args, Workspace workspace, Threads& threads);
void attend_depth(const AttendDepthArgs& args, Workspace workspace, Threads& threads);
void gate_messages(const GateMessagesArgs& args, Workspace workspace, Threads& threads);
void short_conv(const ShortConvArgs& args, Workspace workspace, Threads& threads);
void convolve_heads(const ConvolveHeadsArgs& args, Workspace workspace, Threads& threads);
void relative_attention(const RelativeAttentionArgs& args, Workspace workspace, Threads& threads);
void sparse_attention(const SparseAttentionArgs& args, Workspace workspace, Threads& threads);
void all_reduce(const AllReduceArgs& args, Workspace workspace, Threads& threads);
void all_gather(const AllGatherArgs& args, Workspace workspace, Threads& threads);
void linear_plain(const LinearArgs& args, Workspace workspace, Threads& threads);
void linear_f32(const LinearArgs& args, Workspace workspace, Threads& threads);
void linear_int8(const LinearArgs& args, Workspace workspace, Threads& threads);
void swiglu(const SwigluArgs& args, Workspace workspace, Threads& threads);
void rope_cache(const RopeCacheArgs& args, Workspace workspace, Threads& threads);
void attention(const AttentionArgs& args, Workspace workspace, Threads& threads);
void gated_delta(const GatedDeltaArgs& args, Workspace workspace, Threads& threads);
void sample(const SampleArgs& args, Workspace workspace, Threads& threads);
void rearrange(const RearrangeArgs& args, Workspace workspace, Threads& threads);
void route(const RouteArgs& args, Workspace workspace, Threads& threads);
void fetch_experts(const FetchExpertsArgs& args, Workspace workspace, Threads& threads);
void expert_f32(const ExpertLinearArgs& args, Workspace workspace, Threads& threads);
void combine(const CombineArgs& args, Workspace workspace, Threads& threads);
void delta_rule_recurrent(const DeltaRuleArgs& args, Workspace workspace, Threads& threads);
void solve_tril_plain(const SolveTrilArgs& args, Workspace workspace, Threads& threads);
void gated_delta_verify(const GatedDeltaVerifyArgs& args, Workspace workspace, Threads& threads);
void prepare_step(const PrepareArgs& args, Workspace workspace, Threads& threads);
void accept_drafts(const AcceptArgs& args, Workspace workspace, Threads& threads);
void advance_drafts(const AdvanceArgs& args, Workspace workspace, Threads& threads);
void draft_input(const DraftInputArgs& args, Workspace workspace, Threads& threads);
void prepare_block(const PrepareBlockArgs& args, Workspace workspace, Threads& threads);
void round_rows(const RoundRowsArgs& args, Workspace workspace, Threads& threads);
void block_conv(const BlockConvArgs& args, Workspace workspace, Threads& threads);
void top_tokens(const TopTokensArgs& args, Workspace workspace, Threads& threads);
void choose_drafts(const ChooseDraftsArgs& args, Workspace workspace, Threads& threads);
void patchify(const PatchifyArgs& args, Workspace workspace, Threads& threads);
void layer_norm(const LayerNormArgs& args, Workspace workspace, Threads& threads);
void norm_heads(const NormHeadsArgs& args, Workspace workspace, Threads& threads);
void pool_patches(const PoolPatchesArgs& args, Workspace workspace, Threads& threads);
void widen_rows(const WidenRowsArgs& args, Workspace workspace, Threads& threads);
void gelu(const GeluArgs& args, Workspace workspace, Threads& threads);
void patch_attention(const PatchAttentionArgs& args, Workspace workspace, Threads& threads);

// The instruction set that they use on this machine, such as "AVX2".
std::string simd_name();

// The limits of these threads: reading `memory`, and FP32 multiply-adds (two operations each).
double read_bytes_per_second(const std::byte* memory, size_t bytes, Threads& threads);
double flops(Threads& threads);

}  // namespace nybble::cpu
