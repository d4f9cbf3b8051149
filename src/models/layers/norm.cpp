// The norms, and what else changes a row of the residual stream by itself.
#include "base/error.h"
#include "checkpoint/slicing.h"
#include "graph/binding.h"
#include "models/layers/layers.h"

namespace nybble {
namespace {

struct NormedSum {
  Value branch;
  Value out;
  bool adds;  // to what `out` holds
  bool clears_branch;
  std::optional<VectorId> factor;
};

void record_add_norm(Graph& g, const Module& module, const NormSpec& spec, const NormedSum& sum) {
  sum.branch.expect(Scalar::f32);
  sum.out.expect(Scalar::f32);
  const VectorId weight = norm_weight(g, module, sum.out.width, spec);
  g.record({.name = module.name,
            .module = module.full(),
            .problem = AddNormProblem{sum.out.width},
            .reads = sum.adds ? std::vector{sum.branch, sum.out} : std::vector{sum.branch},
            .writes = sum.clears_branch ? std::vector{sum.out, sum.branch} : std::vector{sum.out},
            .bind = [=](const Binding& at) {
              return AddNormArgs{.branch = at.value<float>(sum.branch),
                                 .residual = sum.adds ? at.value<float>(sum.out) : nullptr,
                                 .weight = at.vector(weight),
                                 .factor = at.vector(sum.factor),
                                 .epsilon = spec.epsilon,
                                 .clears_branch = sum.clears_branch,
                                 .num_tokens = at.step.num_tokens,
                                 .width = sum.out.width,
                                 .out = at.value<float>(sum.out),
                                 .stride = sum.out.stride()};
            }});
}

}  // namespace

VectorId norm_weight(Graph& g, const Module& module, int size, const NormSpec& spec,
                     const std::vector<Slice>& kept) {
  if (spec.weightless) return g.add_constant(slice_values(std::vector(size, 1.0F), kept));
  SmallTensor tensor{
      module.full() + ".weight", {size}, [](float draw) { return 1 + 0.1F * (2 * draw - 1); }};
  if (!spec.one_plus) return g.add_vector(tensor, nullptr, kept);
  tensor.dummy = [](float draw) { return 0.1F * (2 * draw - 1); };
  return g.add_vector(
      tensor, [](float weight) { return weight + 1; }, kept);
}

Value rms_norm(Graph& g, const Module& module, Value x, const NormSpec& spec) {
  return rms_norm(g, module, x, norm_weight(g, module, x.width, spec), spec.epsilon);
}

// In a head, it also gathers the tokens that need logits.
Value rms_norm(Graph& g, const Module& module, Value x, VectorId weight, float epsilon) {
  x.expect(Scalar::f32);
  const Value out = g.add_value(Scalar::bf16, x.width);
  const bool gathers = is_head(g.stage());
  g.set_gain(out, weight);
  g.record({.name = module.name,
            .module = module.full(),
            .problem = NormProblem{x.width},
            .reads = {x},
            .writes = {out},
            .bind = [=](const Binding& at) {
              return NormArgs{.residual = at.value<float>(x),
                              .gather = gathers ? at.step.gather : nullptr,
                              .weight = at.vector(weight),
                              .epsilon = epsilon,
                              .num_tokens = at.step.num_tokens,
                              .width = x.width,
                              .out = at.value<Bf16>(out),
                              .stride = x.stride()};
            }});
  return out;
}

Value add_normed(Graph& g, const Module& module, Value residual, Value branch, const NormSpec& spec,
                 std::optional<VectorId> factor) {
  record_add_norm(g, module, spec,
                  {.branch = g.widen(branch), .out = residual, .adds = true, .factor = factor});
  g.end_block();
  return residual;
}

Value wide_norm(Graph& g, const Module& module, Value x, const NormSpec& spec, bool clears) {
  const Value out = g.add_value(Scalar::f32, x.width);
  record_add_norm(g, module, spec, {.branch = x, .out = out, .clears_branch = clears});
  return out;
}

Node round_rows(const Module& module, Value x, Value out, int column) {
  return {.name = module.name,
          .module = format_text("{}.{}", module.full(), column),
          .problem = RoundRowsProblem{x.width},
          .reads = {x},
          .writes = {out},
          .bind = [=](const Binding& at) {
            return RoundRowsArgs{.x = at.value<float>(x),
                                 .stride = x.stride(),
                                 .num_tokens = at.step.num_tokens,
                                 .width = x.width,
                                 .out = at.value<Bf16>(out) + column,
                                 .out_stride = out.stride()};
          }};
}

Value rounded(Graph& g, const Module& module, Value x) {
  const Value out = g.add_value(Scalar::bf16, x.width);
  g.record(round_rows(module, x, out, 0));
  return out;
}

Value scaled(Graph& g, const std::string& name, Value x, float factor, float cap) {
  x.expect(Scalar::f32);
  if (factor == 1 && cap == 0) return x;
  g.record({.name = name,
            .module = name,
            .problem = ScaleProblem{x.width},
            .reads = {x},
            .writes = {x},
            .bind = [=](const Binding& at) {
              return ScaleArgs{at.value<float>(x), factor,  cap,
                               at.step.num_tokens, x.width, x.stride()};
            }});
  return x;
}

}  // namespace nybble
