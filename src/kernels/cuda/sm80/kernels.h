// The launchers of the kernels for Ampere and later.
#pragma once

#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {

void linear_vector(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_strips(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_mma(const Stream& stream, const LinearArgs& args, Workspace workspace);
void expert_vector(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void expert_strips(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void expert_mma(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void attention_decode(const Stream& stream, const AttentionArgs& args, Workspace workspace);
// What attention_decode launches for a batch with drafts.
void attention_drafts(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void attention_mma(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void attention_wide(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void select_groups_mma(const Stream& stream, const SelectGroupsArgs& args, Workspace workspace);
void relative_attention_decode(const Stream& stream, const RelativeAttentionArgs& args,
                               Workspace workspace);
void relative_attention_mma(const Stream& stream, const RelativeAttentionArgs& args,
                            Workspace workspace);
void sparse_attention_mma(const Stream& stream, const SparseAttentionArgs& args,
                          Workspace workspace);
void patch_attention_mma(const Stream& stream, const PatchAttentionArgs& args, Workspace workspace);
void gated_delta_decode(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);
void gated_delta_short(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);
void gated_delta_chunked(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_chunked(const Stream& stream, const DeltaRuleArgs& args, Workspace workspace);
void solve_tril_mma(const Stream& stream, const SolveTrilArgs& args, Workspace workspace);

inline std::vector<NamedLauncher> sm80_launchers(const Stream& stream) {
  return {bind("linear_vector", stream, linear_vector),
          bind("linear_strips", stream, linear_strips),
          bind("linear_mma", stream, linear_mma),
          bind("expert_vector", stream, expert_vector),
          bind("expert_strips", stream, expert_strips),
          bind("expert_mma", stream, expert_mma),
          bind("attention_decode", stream, attention_decode),
          bind("attention_mma", stream, attention_mma),
          bind("attention_wide", stream, attention_wide),
          bind("select_groups_mma", stream, select_groups_mma),
          bind("relative_attention_decode", stream, relative_attention_decode),
          bind("relative_attention_mma", stream, relative_attention_mma),
          bind("sparse_attention_mma", stream, sparse_attention_mma),
          bind("patch_attention_mma", stream, patch_attention_mma),
          bind("gated_delta_decode", stream, gated_delta_decode),
          bind("gated_delta_short", stream, gated_delta_short),
          bind("gated_delta_chunked", stream, gated_delta_chunked),
          bind("delta_rule_chunked", stream, delta_rule_chunked),
          bind("solve_tril_mma", stream, solve_tril_mma)};
}

}  // namespace nybble::gpu
