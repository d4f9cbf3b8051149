// The launchers of the kernels for Hopper alone.
#pragma once

#include "kernels/gpu/kernels.h"

namespace nybble::gpu {

void linear_wgmma(const Stream& queue, const LinearArgs& args, Workspace workspace);
void attention_wgmma(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void gated_delta_wgmma(const Stream& queue, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_wgmma(const Stream& queue, const DeltaRuleArgs& args, Workspace workspace);

inline std::vector<NamedLauncher> sm90_launchers(const Stream& queue) {
  return {bind("linear_wgmma", queue, linear_wgmma),
          bind("attention_wgmma", queue, attention_wgmma),
          bind("gated_delta_wgmma", queue, gated_delta_wgmma),
          bind("delta_rule_wgmma", queue, delta_rule_wgmma)};
}

}  // namespace nybble::gpu
