// A mixture of experts. The routing never leaves the device.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "graph/binding.h"
#include "models/layers/layers.h"
#include "models/layers/sharding.h"

namespace nybble {
namespace {

// A stack takes the widest activations that any of its experts declares.
bool stacks_with(WeightFormat format, const WeightFormat& other) {
  format.activation_bits = other.activation_bits;
  return format == other;
}

void add_to_stack(Checkpoint& checkpoint, Matrix matrix, Weight& stack) {
  const WeightFormat format = checkpoint.loaded_format(matrix);
  WeightFormat& common = stack.desc.format;
  if (checkpoint.read_input_map(matrix)) {
    fail(
        "{} has reordered or scaled columns (act-order or pre_quant_scale), which are not "
        "supported in experts; use a checkpoint that was quantized without them",
        matrix.module);
  }
  if (stack.matrices.empty()) common = format;
  if (!stacks_with(format, common)) {
    fail(
        "{} is {} and {} is {}, but the experts of a layer must be stored alike; use a checkpoint "
        "that quantizes all of them or none",
        matrix.module, format_name(format), stack.matrices.front().module, format_name(common));
  }
  common.activation_bits = std::max(common.activation_bits, format.activation_bits);
  stack.matrices.push_back(std::move(matrix));
}

// Experts of one size and format. A rank has the same columns of each, or some of them whole.
struct Experts {
  Experts(int hidden, ExpertsSpec kind)
      : spec(std::move(kind)),
        gate_up{{.size_k = hidden,
                 .part_sizes = std::vector(is_gated() ? 2 : 1, spec.mlp.intermediate),
                 .interleaved = is_gated(),
                 .experts = 0}},
        down{{.size_k = spec.mlp.intermediate, .part_sizes = {hidden}, .experts = 0}} {}

  bool is_gated() const { return takes_gate(spec.mlp.activation); }
  const char* first_stack() const { return is_gated() ? spec.stacks.gate_up : "up_proj"; }

  // `stacks` is the module under which the checkpoint may keep all routed experts in two tensors.
  void add(const Graph& g, const Module& expert, const std::string& stacks = {}, int number = 0) {
    const auto matrices = [&](const LinearSpec& projections, const char* tensor, int size_k) {
      const auto parts = static_cast<int>(projections.parts.size());
      std::vector<Matrix> all = matrices_of(expert, size_k, projections);
      for (int part = 0; part < parts && !stacks.empty(); ++part) {
        all[part].stack = {stacks + "." + tensor, spec.route.whole().routed, number, parts, part,
                           spec.stacks.layout};
      }
      return all;
    };
    const int width = spec.mlp.intermediate;
    Matrix last = matrices({{{"down_proj", gate_up.desc.size_k}}}, spec.stacks.down, width).front();
    if (own.count == 0) {
      own = spec.route.is_partial() ? Slice{0, width} : share_inputs(g, last);
      down.desc.size_k = own.count;
      std::ranges::fill(gate_up.desc.part_sizes, own.count);
    }
    if (own.count < width) last.columns = own;
    if (spec.output_factors) last.factor = {*spec.output_factors, number};

    LinearSpec first{{{"gate_proj", width, {own}}, {"up_proj", width, {own}}}};
    if (!is_gated()) first.parts.erase(first.parts.begin());
    std::vector<Matrix> firsts = matrices(first, first_stack(), gate_up.desc.size_k);
    if (spec.route.is_partial() && spec.route.held(number) == spec.route.routed) {
      // Its headers are checked, which accounts for its tensors.
      for (const Matrix& matrix : firsts) g.checkpoint().loaded_format(matrix);
      g.checkpoint().loaded_format(last);
      return;
    }
    for (Matrix& matrix : firsts) add_to_stack(g.checkpoint(), std::move(matrix), gate_up);
    add_to_stack(g.checkpoint(), std::move(last), down);
    gate_up.desc.experts = ++down.desc.experts;
  }

  void add_routed(const Graph& g, const Module& module) {
    spec.route = share_experts(g, spec.route, spec.mlp.intermediate);
    for (int expert = 0; expert < spec.route.whole().routed; ++expert)
      add(g, module / std::to_string(expert), module.full(), expert);
  }

  bool can_take(const Experts& other) const {
    return !spec.route.is_partial() && spec.mlp.intermediate == other.spec.mlp.intermediate &&
           stacks_with(gate_up.desc.format, other.gate_up.desc.format) &&
           stacks_with(down.desc.format, other.down.desc.format);
  }

  ExpertsSpec spec;
  Weight gate_up;  // or up alone
  Weight down;
  Slice own;  // of an expert's inner columns
};

// The outputs of `route`.
struct Routing {
  RouteShape shape;
  Value topk_weights;
  Value inverse_permutation;
  Value sorted_token_ids;
  Value expert_tiles;
};

// It runs only where the plan keeps these experts in host memory. The rest of its arguments are the
// ExpertCache's.
void fetch_experts(Graph& g, const Module& module, const RouteShape& shape, Value logits,
                   std::optional<VectorId> bias = {}) {
  g.record({.name = (module / "fetch").name,
            .module = module.full(),
            .problem = FetchExpertsProblem{shape},
            .reads = {logits},
            .bind = [=](const Binding& at) {
              return FetchExpertsArgs{.shape = shape,
                                      .logits = at.value<float>(logits),
                                      .stride = logits.stride(),
                                      .num_tokens = at.step.num_tokens,
                                      .bias = at.vector(bias)};
            }});
}

// The experts' logits start at that column.
Routing route(Graph& g, const Module& module, const RouteShape& shape, Value logits, int column,
              std::optional<VectorId> bias = {}, float scale = 1) {
  const int slots = shape.slots();
  const Routing out{shape, g.add_value(Scalar::f32, slots), g.add_value(Scalar::i32, slots),
                    g.add_value(Scalar::i32, slots),
                    g.add_value(Scalar::i32, slots * int{sizeof(ExpertTile) / sizeof(int32_t)})};
  g.record({.name = (module / "route").name,
            .module = module.full(),
            .problem = RouteProblem{shape},
            .reads = {logits},
            .writes = {out.topk_weights, out.inverse_permutation, out.sorted_token_ids,
                       out.expert_tiles},
            .bind = [=](const Binding& at) {
              return RouteArgs{.shape = shape,
                               .logits = at.value<float>(logits) + column,
                               .stride = logits.stride(),
                               .num_tokens = at.step.num_tokens,
                               .topk_weights = at.value<float>(out.topk_weights),
                               .inverse_permutation = at.value<int32_t>(out.inverse_permutation),
                               .sorted_token_ids = at.value<int32_t>(out.sorted_token_ids),
                               .expert_tiles = at.value<ExpertTile>(out.expert_tiles),
                               .bias = at.vector(bias),
                               .scale = scale};
            }});
  return out;
}

// Of a stack whose parts' rows alternate, as ExpertLinearArgs::bias has them. Of the terms of a
// sum, only the first has them.
VectorId add_stacked_bias(Graph& g, const Module& stack, const Weight& weight,
                          const RouteShape& shape) {
  const Matrix& first = weight.matrices.front();
  const int experts = weight.desc.experts;
  const int parts = static_cast<int>(weight.desc.part_sizes.size());
  const SmallTensor tensor{stack.full() + "_bias",
                           {shape.whole().experts(), parts * first.size_n},
                           [](float draw) { return draw - 0.5F; }};
  const Slice rows = first.rows.empty() ? Slice{0, first.size_n} : first.rows.front();
  const bool is_kept = !first.columns || first.columns->first == 0;
  const auto read = [=, size_n = first.size_n](Checkpoint& checkpoint) {
    const std::vector<float> stored = checkpoint.read_floats(tensor);
    std::vector<float> bias;
    for (int part = 0; part < experts * parts; ++part) {
      const float* own =
          &stored[size_t{1} * (shape.before * parts + part - part % parts) * size_n + part % parts];
      for (int row = rows.first; row < rows.end(); ++row)
        bias.push_back(is_kept ? own[size_t{1} * row * parts] : 0);
    }
    return bias;
  };
  return g.add_vector(Vector{size_t{1} * experts * weight.desc.size_n(), read});
}

// Gate and up read a row for each token, and down a row for each assignment.
Value expert_linear(Graph& g, const Module& module, const Routing& routing, Weight weight, Value x,
                    Activation activation, std::optional<VectorId> bias) {
  const bool gathers = activation != Activation::none;
  const Value out = g.add_value(Scalar::bf16, weight.desc.part_sizes[0], routing.shape.slots());
  g.record(
      {.name = module.name,
       .module = module.full(),
       .problem = ExpertLinearProblem{weight.desc, routing.shape, activation, bias.has_value()},
       .reads = {x, routing.expert_tiles, routing.sorted_token_ids},
       .writes = {out},
       .bind =
           [=](const Binding& at) {
             return ExpertLinearArgs{
                 .shape = routing.shape,
                 .weight = at.weight(),
                 .expert_tiles = at.value<ExpertTile>(routing.expert_tiles),
                 .sorted_token_ids =
                     gathers ? at.value<int32_t>(routing.sorted_token_ids) : nullptr,
                 .x = at.value<Bf16>(x),
                 .x_stride = x.stride(),
                 .num_tokens = at.step.num_tokens,
                 .activation = activation,
                 .out = at.value<Bf16>(out),
                 .out_stride = out.stride(),
                 .bias = at.vector(bias)};
           },
       .weight = g.add_weight(std::move(weight))});
  return out;
}

void combine(Graph& g, const Module& module, const Routing& routing, Value outputs, Value branch) {
  g.record({.name = (module / "combine").name,
            .module = module.full(),
            .problem = CombineProblem{branch.width, routing.shape},
            .reads = {outputs, routing.topk_weights, routing.inverse_permutation},
            .writes = {branch},
            .bind = [=](const Binding& at) {
              return CombineArgs{
                  .shape = routing.shape,
                  .topk_weights = at.value<float>(routing.topk_weights),
                  .inverse_permutation = at.value<int32_t>(routing.inverse_permutation),
                  .outputs = at.value<Bf16>(outputs),
                  .residual = at.value<float>(branch),
                  .num_tokens = at.step.num_tokens,
                  .width = branch.width,
                  .stride = branch.stride()};
            }});
}

// Adds the experts' weighted outputs to `branch`.
void apply(Graph& g, const Module& module, const Routing& routing, Experts experts, Value x,
           Value branch) {
  std::optional<VectorId> first_bias;
  std::optional<VectorId> down_bias;
  if (experts.spec.bias) {
    first_bias =
        add_stacked_bias(g, module / experts.first_stack(), experts.gate_up, routing.shape);
    down_bias = add_stacked_bias(g, module / "down_proj", experts.down, routing.shape);
  }
  const Module first = module / (experts.is_gated() ? "gate_proj+up_proj" : "up_proj");
  const Value inner = expert_linear(g, first, routing, std::move(experts.gate_up), x,
                                    experts.spec.mlp.activation, first_bias);
  const Value outputs = expert_linear(g, module / "down_proj", routing, std::move(experts.down),
                                      inner, Activation::none, down_bias);
  combine(g, module, routing, outputs, branch);
}

}  // namespace

Value routed_experts(Graph& g, const Module& module, Value x, Value logits,
                     const ExpertsSpec& spec) {
  Experts experts(x.width, spec);
  experts.add_routed(g, module);
  const auto bias =
      spec.choice_bias ? std::optional(g.add_vector(*spec.choice_bias)) : std::nullopt;
  const Value branch = g.add_accumulator(module.name, x.width);
  const RouteShape shape = experts.spec.route;
  fetch_experts(g, module, shape, logits, bias);
  apply(g, module, route(g, module, shape, logits, 0, bias, spec.scale), std::move(experts), x,
        branch);
  return branch;
}

// A shared expert joins the stack of the routed ones, unless its size or its format differs.
Value moe(Graph& g, const Module& module, Value x, const MoeSpec& spec) {
  const bool has_shared = spec.shared_intermediate > 0;
  LinearSpec router{
      .parts = {{"gate", spec.experts}}, .dtype = OutputType::f32, .role = Role::router};
  if (has_shared) router.parts.push_back({"shared_expert_gate", 1});
  const Value logits = linear(g, module, x, router);

  const Module routed_module = module / "experts";
  const Module shared_module = module / "shared_expert";
  Experts routed(x.width, {.route = {spec.experts, spec.top_k, false, spec.renormalized},
                           .mlp = {spec.intermediate}});
  routed.add_routed(g, routed_module);
  Experts shared(x.width, {.mlp = {spec.shared_intermediate}});
  if (has_shared) shared.add(g, shared_module);
  const bool together = routed.can_take(shared);
  if (together) routed.add(g, shared_module);

  const Value branch = g.add_accumulator(module.name, x.width);
  RouteShape shape = routed.spec.route;
  shape.shared = together;
  fetch_experts(g, routed_module, shape, logits);
  apply(g, routed_module, route(g, routed_module, shape, logits, 0), std::move(routed), x, branch);
  if (has_shared && !together) {
    apply(g, shared_module, route(g, shared_module, {.shared = true}, logits, spec.experts),
          std::move(shared), x, branch);
  }
  return branch;
}

}  // namespace nybble
