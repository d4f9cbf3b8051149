// Mamba2: a selective state space behind a short convolution.
#include <cmath>

#include "graph/binding.h"
#include "models/layers/layers.h"

namespace nybble {

Value state_space(Graph& g, const Module& module, Value x, const StateSpaceSpec& spec) {
  const StateSpaceShape shape = spec.shape;
  const Value input = linear(g, module, x, {{{"in_proj", shape.width()}}});

  // Dummy values give exp(A_log) * softplus(dt_bias), the decay per token, from 0.001 to 1.6.
  const std::string name = module.full();
  const auto centered = [](float draw) { return draw - 0.5F; };
  const VectorId conv_weight =
      g.add_vector({name + ".conv1d.weight", {shape.channels(), 1, kConvWidth}, centered});
  const VectorId conv_bias = g.add_vector({name + ".conv1d.bias", {shape.channels()}, centered});
  const VectorId decay_rate = g.add_vector(
      {name + ".A_log", {shape.heads}, [](float draw) { return std::log(1 + 15 * draw); }},
      [](float a_log) { return -std::exp(a_log); });
  const VectorId dt_bias =
      g.add_vector({name + ".dt_bias", {shape.heads}, [](float draw) {
                      return std::log(std::expm1(1e-3F * std::pow(100.0F, draw)));
                    }});
  const VectorId skip =
      g.add_vector({name + ".D", {shape.heads}, [](float draw) { return draw + 0.5F; }});
  const VectorId norm = norm_weight(g, module / "norm", shape.inner(), {spec.epsilon});
  const CacheId state = g.add_cache({{.kind = CacheSpec::Kind::recurrent,
                                      .bytes = {shape.conv_slot_elements() * sizeof(Bf16),
                                                shape.state_slot_elements() * sizeof(float)}}});

  const Value out = g.add_value(Scalar::bf16, shape.inner());
  g.record({.name = (module / "state_space").name,
            .module = name,
            .problem = StateSpaceProblem{shape},
            .reads = {input},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  return StateSpaceArgs{.shape = shape,
                                        .batch = at.batch(),
                                        .input = at.value<Bf16>(input),
                                        .stride = input.stride(),
                                        .conv_weight = at.vector(conv_weight),
                                        .conv_bias = at.vector(conv_bias),
                                        .decay_rate = at.vector(decay_rate),
                                        .dt_bias = at.vector(dt_bias),
                                        .skip = at.vector(skip),
                                        .norm_weight = at.vector(norm),
                                        .epsilon = spec.epsilon,
                                        .conv_state = at.state<Bf16>(state, 0),
                                        .state = at.state<float>(state, 1),
                                        .out = at.value<Bf16>(out),
                                        .out_stride = out.stride()};
                },
            .domain = Domain::batches,
            .state = state});
  return linear(g, module, out, {{{"out_proj", x.width}}});
}

}  // namespace nybble
