// The launchers of the kernels for Ampere and later.
#pragma once

#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {

void linear_vector(const Stream& queue, const LinearArgs& args, Workspace workspace);
void linear_strips(const Stream& queue, const LinearArgs& args, Workspace workspace);
void linear_mma(const Stream& queue, const LinearArgs& args, Workspace workspace);
void expert_strips(const Stream& queue, const ExpertLinearArgs& args, Workspace workspace);
void expert_mma(const Stream& queue, const ExpertLinearArgs& args, Workspace workspace);
void attention_decode(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void attention_mma(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void gated_delta_chunked(const Stream& queue, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_chunked(const Stream& queue, const DeltaRuleArgs& args, Workspace workspace);
void solve_tril_mma(const Stream& queue, const SolveTrilArgs& args, Workspace workspace);

inline std::vector<NamedLauncher> sm80_launchers(const Stream& queue) {
  return {bind("linear_vector", queue, linear_vector),
          bind("linear_strips", queue, linear_strips),
          bind("linear_mma", queue, linear_mma),
          bind("expert_strips", queue, expert_strips),
          bind("expert_mma", queue, expert_mma),
          bind("attention_decode", queue, attention_decode),
          bind("attention_mma", queue, attention_mma),
          bind("gated_delta_chunked", queue, gated_delta_chunked),
          bind("delta_rule_chunked", queue, delta_rule_chunked),
          bind("solve_tril_mma", queue, solve_tril_mma)};
}

}  // namespace nybble::gpu
