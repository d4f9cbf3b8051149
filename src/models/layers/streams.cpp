#include "models/layers/streams.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "graph/binding.h"

namespace nybble {
namespace {

struct StreamsUpdate {
  std::optional<Value> streams;
  bool gathers = false;
  std::optional<Value> branch;
  std::optional<Value> low_rank;
  std::optional<Value> updated;
  std::optional<Value> normed;
};

std::vector<Value> present(std::initializer_list<std::optional<Value>> values) {
  std::vector<Value> list;
  for (const std::optional<Value>& value : values) {
    if (value) list.push_back(*value);
  }
  return list;
}

template <class T>
T* address_if(const Binding& at, const std::optional<Value>& value, int column = 0) {
  return value ? at.value<T>(*value) + column : nullptr;
}

void record_update(Graph& g, const Module& module, const StreamsSpec& spec,
                   const StreamsUpdate& of) {
  std::optional<VectorId> weight;
  if (of.normed) weight = norm_weight(g, module, spec.shape.total(), spec.norm);
  g.record({.name = module.name,
            .module = module.full(),
            .problem = UpdateStreamsProblem{spec.shape},
            .reads = present({of.streams, of.branch, of.low_rank}),
            .writes = present({of.updated, of.normed}),
            .bind = [=](const Binding& at) {
              return UpdateStreamsArgs{.shape = spec.shape,
                                       .num_tokens = at.step.num_tokens,
                                       .streams = address_if<float>(at, of.streams),
                                       .gather = of.gathers ? at.step.gather : nullptr,
                                       .branch = address_if<float>(at, of.branch),
                                       .branch_stride = spec.shape.width,
                                       .logits = address_if<float>(at, of.low_rank, spec.rank),
                                       .logits_stride = of.low_rank ? of.low_rank->stride() : 0,
                                       .weight = at.vector(weight),
                                       .epsilon = spec.norm.epsilon,
                                       .updated = address_if<float>(at, of.updated),
                                       .normed = address_if<Bf16>(at, of.normed),
                                       .stride = spec.shape.total()};
            }});
}

Value project_down(Graph& g, const Module& module, Value normed, const StreamsSpec& spec,
                   bool with_shares) {
  LinearSpec down{.parts = {{"input_mix_weight_down", spec.rank}},
                  .dtype = OutputType::f32,
                  .role = Role::gate};
  if (with_shares) down.parts.push_back({"block_inject_weight", spec.shape.count});
  return linear(g, module, normed, down);
}

Value mix(Graph& g, const Module& module, Value normed, Value low_rank, const StreamsSpec& spec,
          std::optional<Value> zeros) {
  const Value activated = g.add_value(Scalar::bf16, spec.rank);
  g.record({.name = (module / "silu").name,
            .module = module.full(),
            .problem = SiluProblem{spec.rank},
            .reads = {low_rank},
            .writes = {activated},
            .bind = [=](const Binding& at) {
              return SiluArgs{.x = at.value<float>(low_rank),
                              .stride = low_rank.stride(),
                              .factor = 1.0F / static_cast<float>(spec.shape.count),
                              .num_tokens = at.step.num_tokens,
                              .width = spec.rank,
                              .out = at.value<Bf16>(activated),
                              .out_stride = activated.stride()};
            }});
  const Value gates = linear(
      g, module, activated, {.parts = {{"input_mix_weight_up", normed.width}}, .role = Role::gate});
  const Value mixed = g.add_value(Scalar::bf16, spec.shape.width);
  g.record({.name = (module / "mix").name,
            .module = module.full(),
            .problem = MixStreamsProblem{spec.shape},
            .reads = {normed, gates},
            .writes = present({mixed, zeros}),
            .bind = [=](const Binding& at) {
              return MixStreamsArgs{.shape = spec.shape,
                                    .num_tokens = at.step.num_tokens,
                                    .normed = at.value<Bf16>(normed),
                                    .gates = at.value<Bf16>(gates),
                                    .stride = normed.stride(),
                                    .out = at.value<Bf16>(mixed),
                                    .zeros = address_if<float>(at, zeros),
                                    .out_stride = mixed.stride()};
            }});
  return mixed;
}

// A mix is no larger than one norm that had the largest of the streams' weights in each channel.
Vector largest_gain(const Vector& weights, size_t width) {
  return {width, [=](Checkpoint& checkpoint) {
            const std::vector<float> all = weights.read(checkpoint);
            std::vector<float> largest(width);
            for (size_t i = 0; i < all.size(); ++i)
              largest[i % width] = std::max(largest[i % width], std::abs(all[i]));
            return largest;
          }};
}

}  // namespace

void Streams::update(const Module& module, std::optional<Value> normed) {
  const Value updated = streams_ ? *streams_ : g_.add_value(Scalar::f32, spec_.shape.total());
  record_update(g_, module, spec_,
                {.streams = streams_,
                 .branch = branch_,
                 .low_rank = low_rank_,
                 .updated = branch_ ? std::optional(updated) : std::nullopt,
                 .normed = normed});
  streams_ = updated;
  branch_ = low_rank_ = std::nullopt;
}

Value Streams::read(const Module& module) {
  const StreamsShape& shape = spec_.shape;
  const Value normed = g_.add_value(Scalar::bf16, shape.total());
  update(module / "hc_norm", normed);
  low_rank_ = project_down(g_, module, normed, spec_, /*with_shares=*/true);
  branch_ = g_.add_value(Scalar::f32, shape.width);
  const Value mixed = mix(g_, module, normed, *low_rank_, spec_, branch_);
  const VectorId weights = norm_weight(g_, module / "hc_norm", shape.total(), spec_.norm);
  g_.set_gain(mixed, g_.add_vector(largest_gain(g_.vector(weights), shape.width)));
  return mixed;
}

Value Streams::settle(const Module& module) {
  if (branch_) update(module / "add_branch", std::nullopt);
  return *streams_;
}

Value stream_norms(Graph& g, const Module& module, Value streams, const StreamsSpec& spec,
                   bool gathers) {
  const Value normed = g.add_value(Scalar::bf16, streams.width);
  record_update(g, module, spec, {.streams = streams, .gathers = gathers, .normed = normed});
  return normed;
}

Value mix_for_head(Graph& g, const Module& module, Value streams, const StreamsSpec& spec) {
  const Value normed = stream_norms(g, module / "hc_norm", streams, spec, /*gathers=*/true);
  return mix(g, module, normed, project_down(g, module, normed, spec, /*with_shares=*/false), spec,
             std::nullopt);
}

Value linear_of_each(Graph& g, const Module& module, Value normed, const StreamsShape& shape) {
  const Matrix matrix{.module = module.full(),
                      .size_n = shape.width,
                      .size_k = shape.width,
                      .narrowed = module.narrowed};
  const WeightDesc desc{g.checkpoint().loaded_format(matrix), shape.width, {shape.width}};
  if (g.checkpoint().read_input_map(matrix))
    fail("{} has reordered or scaled columns, which it cannot have; export it unquantized",
         matrix.module);
  const Value out = g.add_value(Scalar::f32, shape.total());
  for (int first = 0; first < shape.total(); first += shape.width) {
    g.record({.name = module.name,
              .module = matrix.module,
              .problem = LinearProblem{desc, kF32Output},
              .reads = {normed},
              .writes = {out},
              .bind =
                  [=](const Binding& at) {
                    return LinearArgs{.weight = at.weight(),
                                      .x = at.value<Bf16>(normed) + first,
                                      .x_stride = normed.stride(),
                                      .num_tokens = at.step.num_tokens,
                                      .epilogue = kF32Output,
                                      .out = at.value<float>(out) + first,
                                      .out_stride = out.stride()};
                  },
              .weight = g.add_weight({desc, {matrix}})});
  }
  return out;
}

}  // namespace nybble
