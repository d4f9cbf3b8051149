// Mamba2: a selective state space behind a short convolution.
#include <cmath>

#include "base/error.h"
#include "graph/binding.h"
#include "models/layers/layers.h"

namespace nybble {

Value state_space(Graph& g, const Module& module, Value x, const StateSpaceSpec& spec) {
  // A group's heads share a norm, so a rank takes whole groups.
  const StateSpaceShape whole = spec.shape;
  if (whole.groups < g.shard().size) {
    fail("{} has {} group{} of heads, too few for {} ranks; use a smaller --tensor-parallel-size",
         module.full(), whole.groups, whole.groups == 1 ? "" : "s", g.shard().size);
  }
  const Slice groups = g.shard().part_of(whole.groups);
  const Slice heads = groups.times(whole.heads / whole.groups);
  const Slice inner = heads.times(whole.head_dim);
  const StateSpaceShape shape{heads.count, whole.head_dim, groups.count};
  // This rank's x, B and C, where a channel has `size` elements and the first is at `offset`.
  const auto channels = [&](int size, int offset = 0) {
    return std::vector{inner.times(size, offset),
                       groups.times(kStateSize, whole.b_channel(0)).times(size, offset),
                       groups.times(kStateSize, whole.c_channel(0)).times(size, offset)};
  };
  std::vector<Slice> rows = channels(1, whole.inner());
  rows.insert(rows.begin(), inner);
  rows.push_back(heads.times(1, whole.dt_column()));
  const Value input = linear(g, module, x, {{{"in_proj", whole.width(), rows}}});

  // Dummy values give exp(A_log) * softplus(dt_bias), the decay per token, from 0.001 to 1.6.
  const std::string name = module.full();
  const auto centered = [](float draw) { return draw - 0.5F; };
  const VectorId conv_weight =
      g.add_vector({name + ".conv1d.weight", {whole.channels(), 1, kConvWidth}, centered}, nullptr,
                   channels(kConvWidth));
  const VectorId conv_bias =
      g.add_vector({name + ".conv1d.bias", {whole.channels()}, centered}, nullptr, channels(1));
  const VectorId decay_rate = g.add_vector(
      {name + ".A_log", {whole.heads}, [](float draw) { return std::log(1 + 15 * draw); }},
      [](float a_log) { return -std::exp(a_log); }, {heads});
  const VectorId dt_bias = g.add_vector(
      {name + ".dt_bias",
       {whole.heads},
       [](float draw) { return std::log(std::expm1(1e-3F * std::pow(100.0F, draw))); }},
      nullptr, {heads});
  const VectorId skip = g.add_vector(
      {name + ".D", {whole.heads}, [](float draw) { return draw + 0.5F; }}, nullptr, {heads});
  const VectorId norm = norm_weight(g, module / "norm", whole.inner(), {spec.epsilon}, {inner});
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
  return linear(g, module, out,
                {.parts = {{"out_proj", x.width}}, .inputs = {inner.first, whole.inner()}});
}

}  // namespace nybble
