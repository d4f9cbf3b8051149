// The launchers of the portable kernels.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "device/backend.h"
#include "kernels/gpu/platform.h"

namespace nybble::gpu {

void norm(const Stream& stream, const NormArgs& args, Workspace workspace);
void add_norm(const Stream& stream, const AddNormArgs& args, Workspace workspace);
void scale_rows(const Stream& stream, const ScaleArgs& args, Workspace workspace);
void all_reduce_one_shot(const Stream& stream, const AllReduceArgs& args, Workspace workspace);
void all_reduce_library(const Stream& stream, const AllReduceArgs& args, Workspace workspace);
void all_gather(const Stream& stream, const AllGatherArgs& args, Workspace workspace);
void state_space_recurrent(const Stream& stream, const StateSpaceArgs& args, Workspace workspace);
void update_streams(const Stream& stream, const UpdateStreamsArgs& args, Workspace workspace);
void silu_rows(const Stream& stream, const SiluArgs& args, Workspace workspace);
void mix_streams(const Stream& stream, const MixStreamsArgs& args, Workspace workspace);
void gate_streams(const Stream& stream, const GateStreamsArgs& args, Workspace workspace);
void ngram_embed(const Stream& stream, const NgramEmbedArgs& args, Workspace workspace);
void dilated_conv(const Stream& stream, const DilatedConvArgs& args, Workspace workspace);
void index_cache(const Stream& stream, const IndexCacheArgs& args, Workspace workspace);
void select_groups_plain(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace);
void attend_depth(const Stream& stream, const AttendDepthArgs& args, Workspace workspace);
void gate_messages(const Stream& stream, const GateMessagesArgs& args, Workspace workspace);
void short_conv(const Stream& stream, const ShortConvArgs& args, Workspace workspace);
void convolve_heads(const Stream& stream, const ConvolveHeadsArgs& args, Workspace workspace);
void relative_attention_plain(const Stream& stream, const RelativeAttentionArgs& args,
                              Workspace workspace);
void sparse_attention_plain(const Stream& stream, const SparseAttentionArgs& args,
                            Workspace workspace);
void swiglu(const Stream& stream, const SwigluArgs& args, Workspace workspace);
void rearrange(const Stream& stream, const RearrangeArgs& args, Workspace workspace);
void route(const Stream& stream, const RouteArgs& args, Workspace workspace);
void fetch_experts(const Stream& stream, const FetchExpertsArgs& args, Workspace workspace);
void combine(const Stream& stream, const CombineArgs& args, Workspace workspace);
void rope_cache(const Stream& stream, const RopeCacheArgs& args, Workspace workspace);
void attention_plain(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void gated_delta_recurrent(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_recurrent(const Stream& stream, const DeltaRuleArgs& args, Workspace workspace);
void solve_tril_plain(const Stream& stream, const SolveTrilArgs& args, Workspace workspace);
void sample(const Stream& stream, const SampleArgs& args, Workspace workspace);
void gated_delta_verify(const Stream& stream, const GatedDeltaVerifyArgs& args,
                        Workspace workspace);
void prepare_step(const Stream& stream, const PrepareArgs& args, Workspace workspace);
void accept_drafts(const Stream& stream, const AcceptArgs& args, Workspace workspace);
void advance_drafts(const Stream& stream, const AdvanceArgs& args, Workspace workspace);
void draft_input(const Stream& stream, const DraftInputArgs& args, Workspace workspace);
void prepare_block(const Stream& stream, const PrepareBlockArgs& args, Workspace workspace);
void round_rows(const Stream& stream, const RoundRowsArgs& args, Workspace workspace);
void block_conv(const Stream& stream, const BlockConvArgs& args, Workspace workspace);
void top_tokens(const Stream& stream, const TopTokensArgs& args, Workspace workspace);
void choose_drafts(const Stream& stream, const ChooseDraftsArgs& args, Workspace workspace);
void patchify(const Stream& stream, const PatchifyArgs& args, Workspace workspace);
void layer_norm(const Stream& stream, const LayerNormArgs& args, Workspace workspace);
void norm_heads(const Stream& stream, const NormHeadsArgs& args, Workspace workspace);
void pool_patches(const Stream& stream, const PoolPatchesArgs& args, Workspace workspace);
void widen_rows(const Stream& stream, const WidenRowsArgs& args, Workspace workspace);
void gelu(const Stream& stream, const GeluArgs& args, Workspace workspace);
void patch_attention_plain(const Stream& stream, const PatchAttentionArgs& args,
                           Workspace workspace);

// `stream` must outlive the launcher.
template <class Args>
NamedLauncher bind(std::string_view name, const Stream& stream,
                   void (*function)(const Stream&, const Args&, Workspace)) {
  return {name, [&stream, function](const OpArgs& args, Workspace workspace) {
            function(stream, std::get<Args>(args), workspace);
          }};
}

inline std::vector<NamedLauncher> portable_launchers(const Stream& stream) {
  return {bind("norm", stream, norm),
          bind("add_norm", stream, add_norm),
          bind("scale", stream, scale_rows),
          bind("state_space_recurrent", stream, state_space_recurrent),
          bind("update_streams", stream, update_streams),
          bind("silu", stream, silu_rows),
          bind("mix_streams", stream, mix_streams),
          bind("gate_streams", stream, gate_streams),
          bind("ngram_embed", stream, ngram_embed),
          bind("dilated_conv", stream, dilated_conv),
          bind("index_cache", stream, index_cache),
          bind("select_groups_plain", stream, select_groups_plain),
          bind("attend_depth", stream, attend_depth),
          bind("gate_messages", stream, gate_messages),
          bind("short_conv", stream, short_conv),
          bind("convolve_heads", stream, convolve_heads),
          bind("relative_attention_plain", stream, relative_attention_plain),
          bind("sparse_attention_plain", stream, sparse_attention_plain),
          bind("all_reduce_one_shot", stream, all_reduce_one_shot),
          bind("all_reduce_nccl", stream, all_reduce_library),
          bind("all_gather", stream, all_gather),
          bind("swiglu", stream, swiglu),
          bind("rearrange", stream, rearrange),
          bind("route", stream, route),
          bind("fetch_experts", stream, fetch_experts),
          bind("combine", stream, combine),
          bind("rope_cache", stream, rope_cache),
          bind("attention_plain", stream, attention_plain),
          bind("gated_delta_recurrent", stream, gated_delta_recurrent),
          bind("delta_rule_recurrent", stream, delta_rule_recurrent),
          bind("solve_tril_plain", stream, solve_tril_plain),
          bind("gated_delta_verify", stream, gated_delta_verify),
          bind("prepare_step", stream, prepare_step),
          bind("accept_drafts", stream, accept_drafts),
          bind("advance_drafts", stream, advance_drafts),
          bind("draft_input", stream, draft_input),
          bind("prepare_block", stream, prepare_block),
          bind("round_rows", stream, round_rows),
          bind("block_conv", stream, block_conv),
          bind("top_tokens", stream, top_tokens),
          bind("choose_drafts", stream, choose_drafts),
          bind("patchify", stream, patchify),
          bind("layer_norm", stream, layer_norm),
          bind("norm_heads", stream, norm_heads),
          bind("pool_patches", stream, pool_patches),
          bind("widen_rows", stream, widen_rows),
          bind("gelu", stream, gelu),
          bind("patch_attention_plain", stream, patch_attention_plain),
          bind("sample", stream, sample)};
}

// out = E4M3(x / input_scale), row-major, after args.norm if there is one. The weight's width is a
// multiple of 16.
void quantize_input(const Stream& stream, const LinearArgs& args, uint8_t* out);

}  // namespace nybble::gpu
