// The launchers of the kernels for Hopper alone.
#pragma once

#include "kernels/gpu/kernels.h"

namespace nybble::gpu {

void linear_wgmma(const Stream& stream, const LinearArgs& args, Workspace workspace);
void linear_wgmma_fp8(const Stream& stream, const LinearArgs& args, Workspace workspace);
void expert_wgmma(const Stream& stream, const ExpertLinearArgs& args, Workspace workspace);
void attention_decode_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void attention_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void relative_attention_wgmma(const Stream& stream, const RelativeAttentionArgs& args,
                              Workspace workspace);
void sparse_attention_wgmma(const Stream& stream, const SparseAttentionArgs& args,
                            Workspace workspace);
void attention_wide_wgmma(const Stream& stream, const AttentionArgs& args, Workspace workspace);
void patch_attention_wgmma(const Stream& stream, const PatchAttentionArgs& args,
                           Workspace workspace);
void gated_delta_wgmma(const Stream& stream, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_wgmma(const Stream& stream, const DeltaRuleArgs& args, Workspace workspace);

inline std::vector<NamedLauncher> sm90_launchers(const Stream& stream) {
  return {bind("linear_wgmma", stream, linear_wgmma),
          bind("linear_wgmma_fp8", stream, linear_wgmma_fp8),
          bind("expert_wgmma", stream, expert_wgmma),
          bind("attention_decode_wgmma", stream, attention_decode_wgmma),
          bind("attention_wgmma", stream, attention_wgmma),
          bind("relative_attention_wgmma", stream, relative_attention_wgmma),
          bind("sparse_attention_wgmma", stream, sparse_attention_wgmma),
          bind("attention_wide_wgmma", stream, attention_wide_wgmma),
          bind("patch_attention_wgmma", stream, patch_attention_wgmma),
          bind("gated_delta_wgmma", stream, gated_delta_wgmma),
          bind("delta_rule_wgmma", stream, delta_rule_wgmma)};
}

}  // namespace nybble::gpu
