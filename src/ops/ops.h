// The table of operations. Each folder beside it holds some contracts and their references.
#pragma once

#include <variant>

#include "ops/attention/attention.h"
#include "ops/attention/relative.h"
#include "ops/collective/collective.h"
#include "ops/convolution/convolution.h"
#include "ops/depth/depth.h"
#include "ops/gated_delta/gated_delta.h"
#include "ops/linear/linear.h"
#include "ops/moe/fetch.h"
#include "ops/moe/moe.h"
#include "ops/ngram/ngram.h"
#include "ops/norm/norm.h"
#include "ops/sampling/sampling.h"
#include "ops/sparse/sparse.h"
#include "ops/speculation/choice.h"
#include "ops/speculation/speculation.h"
#include "ops/standalone/delta_rule.h"
#include "ops/state_space/state_space.h"
#include "ops/step/step.h"
#include "ops/streams/streams.h"
#include "ops/tower/pooling.h"
#include "ops/tower/tower.h"

namespace nybble {

template <class... Problems>
struct OpTable {
  using Problem = std::variant<Problems...>;
  using Args = std::variant<typename Problems::Args...>;

  // Calls `action` with an empty problem of each operation.
  static void for_each(auto&& action) { (action(Problems{}), ...); }
};

using Ops =
    OpTable<EmbedProblem, NormProblem, LinearProblem, SwigluProblem, RearrangeProblem,
            RopeCacheProblem, AttentionProblem, GatedDeltaProblem, GatedDeltaVerifyProblem,
            RouteProblem, ExpertLinearProblem, CombineProblem, FetchExpertsProblem, PrepareProblem,
            SampleProblem, AcceptProblem, AdvanceProblem, DraftInputProblem, PrepareBlockProblem,
            RoundRowsProblem, BlockConvProblem, TopTokensProblem, ChooseDraftsProblem,
            PatchifyProblem, LayerNormProblem, GeluProblem, PatchAttentionProblem, AddNormProblem,
            ScaleProblem, StateSpaceProblem, UpdateStreamsProblem, SiluProblem, MixStreamsProblem,
            GateStreamsProblem, NgramEmbedProblem, DilatedConvProblem, IndexCacheProblem,
            SelectGroupsProblem, SparseAttentionProblem, NormHeadsProblem, PoolPatchesProblem,
            AttendDepthProblem, GateMessagesProblem, ShortConvProblem, ConvolveHeadsProblem,
            RelativeAttentionProblem, WidenRowsProblem,
            // Only for a model on several ranks.
            AllReduceProblem, AllGatherProblem,
            // For nybble.ops alone: no model records these.
            DeltaRuleProblem, SolveTrilProblem>;

using OpArgs = Ops::Args;

struct Problem : Ops::Problem {
  using Ops::Problem::variant;

  template <class P>
  bool is() const {
    return std::holds_alternative<P>(*this);
  }
  template <class P>
  const P& as() const {
    return std::get<P>(*this);
  }

  std::string_view op() const;  // the operation's name, such as LinearArgs::kOp
  std::string key() const;      // such as "linear NVFP4 W4A16 17408+17408x5120 gated bf16"
  bool is_gemm() const { return is<LinearProblem>() || is<ExpertLinearProblem>(); }
  // These are empty for an operation that has none.
  const WeightDesc& weight() const;
  const RouteShape& route() const;
  // Of attention that reads its whole context or window, with or without a bias. Otherwise null.
  const AttentionShape* dense_attention() const;

  bool operator==(const Problem& other) const;
};

}  // namespace nybble
