// Gated DeltaNet: linear attention with a short convolution and a recurrent state.
#include <cmath>

#include "graph/binding.h"
#include "models/layers/layers.h"
#include "models/layers/sharding.h"

namespace nybble {

Value gated_delta_net(Graph& g, const Module& module, Value x, const GatedDeltaSpec& spec) {
  const DeltaShape whole{spec.key_heads, spec.value_heads};
  const int heads = spec.value_heads;
  const int value_width = heads * kDeltaHeadDim;
  const auto [own, own_keys] = share_heads(g, module.full(), heads, spec.key_heads);
  const DeltaShape shape{own_keys.count, own.count, spec.sigmoid_gate};
  const Slice values = own.times(kDeltaHeadDim);
  // This rank's queries, keys and values, where a channel has `size` elements.
  const auto channels = [&, keys = own_keys](int size) {
    return std::vector{keys.times(kDeltaHeadDim).times(size),
                       keys.times(kDeltaHeadDim, whole.key_column()).times(size),
                       values.times(1, whole.value_column()).times(size)};
  };
  // The narrow GEMM goes first, so that the wide one fetches its weights meanwhile.
  const Value ab = linear(g, module, x,
                          {.parts = {{"in_proj_a", heads, {own}}, {"in_proj_b", heads, {own}}},
                           .dtype = OutputType::f32,
                           .role = Role::gate});
  const Value qkvz = linear(
      g, module, x,
      {{{"in_proj_qkv", whole.channels(), channels(1)}, {"in_proj_z", value_width, {values}}}});

  // Dummy values give exp(A_log) * softplus(dt_bias), the decay per token, from 0.001 to 1.6.
  const std::string name = module.full();
  const VectorId conv_weight = g.add_vector({name + ".conv1d.weight",
                                             {whole.channels(), 1, kConvWidth},
                                             [](float draw) { return draw - 0.5F; }},
                                            nullptr, channels(kConvWidth));
  const VectorId decay_rate =
      g.add_vector({name + ".A_log", {heads}, [](float draw) { return std::log(1 + 15 * draw); }},
                   [](float a_log) { return -std::exp(a_log); }, {own});
  const VectorId dt_bias = g.add_vector(
      {name + ".dt_bias",
       {heads},
       [](float draw) { return std::log(std::expm1(1e-3F * std::pow(100.0F, draw))); }},
      nullptr, {own});
  const VectorId norm = norm_weight(g, module / "norm", kDeltaHeadDim, {spec.epsilon});
  const CacheId state = g.add_cache({{.kind = CacheSpec::Kind::recurrent,
                                      .bytes = {shape.conv_slot_elements() * sizeof(Bf16),
                                                shape.state_slot_elements() * sizeof(float),
                                                own.count * sizeof(DeferredUpdates)}}});

  const Value out = g.add_value(Scalar::bf16, values.count);
  const auto bind = [=](const Binding& at) {
    return GatedDeltaArgs{.shape = shape,
                          .batch = at.batch(),
                          .qkvz = at.value<Bf16>(qkvz),
                          .stride = qkvz.stride(),
                          .ab = at.value<float>(ab),
                          .ab_stride = ab.stride(),
                          .conv_weight = at.vector(conv_weight),
                          .decay_rate = at.vector(decay_rate),
                          .dt_bias = at.vector(dt_bias),
                          .norm_weight = at.vector(norm),
                          .epsilon = spec.epsilon,
                          .conv_state = at.state<Bf16>(state, 0),
                          .state = at.state<float>(state, 1),
                          .deferred = at.state<DeferredUpdates>(state, 2),
                          .out = at.value<Bf16>(out),
                          .out_stride = out.stride()};
  };
  // Tokens that may yet be rejected go to the replay buffers, and not into the state.
  const ReplayId inputs = g.add_replay_buffer(shape.channels() * sizeof(Bf16));
  const ReplayId updates = g.add_replay_buffer(DeltaReplayRow{shape}.width() * sizeof(float));
  g.record({.name = (module / "gated_delta_verify").name,
            .module = name,
            .problem = GatedDeltaVerifyProblem{shape},
            .reads = {qkvz, ab},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  return GatedDeltaVerifyArgs{bind(at), at.step.verified, at.step.verified_count,
                                              at.replay_buffer<Bf16>(inputs),
                                              at.replay_buffer<float>(updates)};
                },
            .domain = Domain::verified});
  g.record({.name = (module / "gated_delta").name,
            .module = name,
            .problem = GatedDeltaProblem{shape},
            .reads = {qkvz, ab},
            .writes = {out},
            .bind = bind,
            .domain = Domain::unverified,
            .state = state});
  return linear(g, module, out,
                {.parts = {{"out_proj", x.width}}, .inputs = {values.first, value_width}});
}

}  // namespace nybble
