// Every operation of ops/ops.h, plainly and in FP64. All pointers are host memory. Nothing is
// written through them: results are returned unrounded, row-major and without padding.
#pragma once

#include <span>
#include <vector>

#include "base/weight.h"
#include "ops/ops.h"

namespace nybble::reference {

// `spread` is the root of the summed squares of the terms that make up `value`. If each term is
// off by a random share e of itself, the value is off by about e * spread.
struct Sum {
  double value = 0;
  double spread = 0;
};

double sigmoid(double x);
double silu(double x);

HostWeight one_expert(const HostWeight& stack, int expert);

// One row of W, counted through all parts.
std::vector<double> weight_row(const HostWeight& weight, int row);

// [tokens, cols]
std::vector<double> embed(const HostWeight& table, std::span<const Token> tokens);

// [rows, cols]
std::vector<double> norm(const NormArgs& args);

// x * W^T for x of [rows, cols], as [rows, desc.rows()]. A gated weight gives gate, then up.
// For one run of expert_linear, W is one_expert of the stack.
std::vector<Sum> linear(const HostWeight& weight, std::span<const double> x);

// [rows, cols]
std::vector<double> swiglu(const SwigluArgs& args);

// [rows, cols]
std::vector<double> rearrange(const RearrangeArgs& args);

// The expert and the share of each slot, as [rows, slots]. A logit that is no number comes last.
struct Choices {
  std::vector<int32_t> experts;
  std::vector<double> shares;
};
Choices choose_experts(const RouteArgs& args);

// The other outputs of `route`, from Choices::experts.
struct Assignments {
  std::vector<int32_t> places;
  std::vector<int32_t> sources;
  std::vector<ExpertRun> runs;
};
Assignments sort_assignments(const RouteShape& shape, std::span<const int32_t> experts);

// The residual afterwards, as [rows, cols].
std::vector<Sum> combine(const CombineArgs& args);

// qkv with its queries and keys normalized and rotated, as [rows, shape.width()]. The cache takes
// its keys and values from this.
std::vector<Sum> rope(const RopeCacheArgs& args);

// Where element 0 of a head lies in KvCache::keys or values.
size_t cache_index(const AttentionShape& shape, int cache_slot, int kv_head);

// [batch.rows, query_heads * head_dim]
std::vector<Sum> attention(const AttentionArgs& args);

struct DeltaResult {
  std::vector<Sum> out;    // [batch.rows, value_heads * kDeltaHeadDim]
  std::vector<Sum> state;  // [batch.count, state_slot_elements()], in the order of the sequences
  // [batch.rows, DeltaLogRow::width()], if no sequence has more rows than a step can verify.
  std::vector<Sum> updates;
};
DeltaResult gated_delta(const GatedDeltaArgs& args);
// The same for sequences.rows rows, with the state in the layout that `args` asks for.
DeltaResult delta_rule(const DeltaRuleArgs& args);

// [sequences.rows, heads, size]
std::vector<Sum> solve_tril(const SolveTrilArgs& args);

// Step 3 of ops/sampling.h.
std::vector<float> edited_logits(const SampleArgs& args, int row);

// The smallest of the edited logits that the filters of step 5 keep.
double lowest_kept_logit(std::span<const float> logits, const SampleSettings& settings);

// What step 5 maximizes.
double noisy_score(float logit, Token token, const SampleSettings& settings);

// The log of the sum of exp(logit), over the row as it came.
double log_normalizer(const SampleArgs& args, int row);

// Fields that the settings do not ask for are 0.
SampleResult sample(const SampleArgs& args, int row);

}  // namespace nybble::reference
