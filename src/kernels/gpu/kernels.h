// The launchers of the portable kernels.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "device/backend.h"
#include "kernels/gpu/platform.h"

namespace nybble::gpu {

void norm(const Stream& queue, const NormArgs& args, Workspace workspace);
void swiglu(const Stream& queue, const SwigluArgs& args, Workspace workspace);
void rearrange(const Stream& queue, const RearrangeArgs& args, Workspace workspace);
void route(const Stream& queue, const RouteArgs& args, Workspace workspace);
void combine(const Stream& queue, const CombineArgs& args, Workspace workspace);
void rope_cache(const Stream& queue, const RopeCacheArgs& args, Workspace workspace);
void attention_plain(const Stream& queue, const AttentionArgs& args, Workspace workspace);
void gated_delta_recurrent(const Stream& queue, const GatedDeltaArgs& args, Workspace workspace);
void delta_rule_recurrent(const Stream& queue, const DeltaRuleArgs& args, Workspace workspace);
void solve_tril_plain(const Stream& queue, const SolveTrilArgs& args, Workspace workspace);
void sample(const Stream& queue, const SampleArgs& args, Workspace workspace);
void gated_delta_verify(const Stream& queue, const GatedDeltaVerifyArgs& args, Workspace workspace);
void accept_drafts(const Stream& queue, const AcceptArgs& args, Workspace workspace);
void advance_drafts(const Stream& queue, const AdvanceArgs& args, Workspace workspace);
void draft_input(const Stream& queue, const DraftInputArgs& args, Workspace workspace);

// `queue` must outlive the launcher.
template <class Args>
NamedLauncher bind(std::string_view name, const Stream& queue,
                   void (*function)(const Stream&, const Args&, Workspace)) {
  return {name, [&queue, function](const OpArgs& args, Workspace workspace) {
            function(queue, std::get<Args>(args), workspace);
          }};
}

inline std::vector<NamedLauncher> portable_launchers(const Stream& queue) {
  return {bind("norm", queue, norm),
          bind("swiglu", queue, swiglu),
          bind("rearrange", queue, rearrange),
          bind("route", queue, route),
          bind("combine", queue, combine),
          bind("rope_cache", queue, rope_cache),
          bind("attention_plain", queue, attention_plain),
          bind("gated_delta_recurrent", queue, gated_delta_recurrent),
          bind("delta_rule_recurrent", queue, delta_rule_recurrent),
          bind("solve_tril_plain", queue, solve_tril_plain),
          bind("gated_delta_verify", queue, gated_delta_verify),
          bind("accept_drafts", queue, accept_drafts),
          bind("advance_drafts", queue, advance_drafts),
          bind("draft_input", queue, draft_input),
          bind("sample", queue, sample)};
}

// out = E4M3(x / input_scale), row-major, after args.norm if there is one. The weight's width is a
// multiple of 16.
void quantize_input(const Stream& queue, const LinearArgs& args, uint8_t* out);

}  // namespace nybble::gpu
