#include "graph/binding.h"
#include "models/layers/layers.h"

namespace nybble {

VectorId norm_weight(Graph& g, const Module& module, int size, const NormSpec& spec) {
  SmallTensor tensor{
      module.full() + ".weight", {size}, [](float draw) { return 1 + 0.1F * (2 * draw - 1); }};
  if (!spec.one_plus) return g.add_vector(tensor);
  tensor.dummy = [](float draw) { return 0.1F * (2 * draw - 1); };
  return g.add_vector(tensor, [](float weight) { return weight + 1; });
}

// In a head, it also gathers the tokens that need logits.
Value rms_norm(Graph& g, const Module& module, Value x, const NormSpec& spec) {
  x.expect(Scalar::f32);
  const VectorId weight = norm_weight(g, module, x.width, spec);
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
                              .epsilon = spec.epsilon,
                              .num_tokens = at.step.num_tokens,
                              .width = x.width,
                              .out = at.value<Bf16>(out),
                              .stride = x.stride()};
            }});
  return out;
}

}  // namespace nybble
