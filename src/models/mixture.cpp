#include "models/mixture.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace nybble {
namespace {

// A stack takes the widest activations that any of its experts declares.
bool stacks_with(WeightFormat format, const WeightFormat& other) {
  format.activation_bits = other.activation_bits;
  return format == other;
}

// The matrices of one stack.
struct Matrices {
  void add(Checkpoint& checkpoint, std::string module) {
    const WeightFormat format = checkpoint.describe_matrix(module, desc.part_sizes[0], desc.size_k);
    if (checkpoint.read_input_map(module, desc.size_k)) {
      fail(
          "{} has reordered or scaled columns (act-order or pre_quant_scale), which are not "
          "supported in experts; use a checkpoint that was quantized without them",
          module);
    }
    if (modules.empty()) desc.format = format;
    if (!stacks_with(format, desc.format)) {
      fail(
          "{} is {} and {} is {}, but the experts of a layer must be stored alike; use a "
          "checkpoint that quantizes all of them or none",
          module, format_name(format), modules.front(), format_name(desc.format));
    }
    desc.format.activation_bits = std::max(desc.format.activation_bits, format.activation_bits);
    modules.push_back(std::move(module));
  }

  WeightDesc desc;
  std::vector<std::string> modules;
};

Projection make_router(Blueprint& blueprint, const ModulePath& path, const ExpertsConfig& config) {
  std::vector<ProjectionPart> parts = {{"gate", config.routed}};
  if (config.shared_width > 0) parts.push_back({"shared_expert_gate", 1});
  return {blueprint, path, {parts, Buffer::normed, blueprint.config().hidden, Buffer::gates}};
}

}  // namespace

struct Mixture::Experts {
  Experts(int hidden, int width)
      : gate_up{{{}, hidden, {width, width}, /*gated=*/true}}, down{{{}, width, {hidden}}} {}

  void add(Checkpoint& checkpoint, const std::string& expert) {
    gate_up.add(checkpoint, expert + ".gate_proj");
    gate_up.add(checkpoint, expert + ".up_proj");
    down.add(checkpoint, expert + ".down_proj");
  }

  bool can_take(const Experts& other) const {
    return down.desc.size_k == other.down.desc.size_k &&
           stacks_with(gate_up.desc.format, other.gate_up.desc.format) &&
           stacks_with(down.desc.format, other.down.desc.format);
  }

  Matrices gate_up;
  Matrices down;
};

Mixture::Mixture(Blueprint& blueprint, const ModulePath& path, const ExpertsConfig& config)
    : hidden_(blueprint.config().hidden), router_(make_router(blueprint, path, config)) {
  Checkpoint& checkpoint = blueprint.checkpoint();
  const ModulePath routed_path = path / "experts";
  const ModulePath shared_path = path / "shared_expert";
  Experts routed(hidden_, config.width);
  for (int expert = 0; expert < config.routed; ++expert) {
    routed.add(checkpoint, (routed_path / std::to_string(expert)).full());
  }
  Experts shared(hidden_, config.shared_width);
  if (config.shared_width > 0) shared.add(checkpoint, shared_path.full());

  const bool together = routed.can_take(shared);
  if (together) routed.add(checkpoint, shared_path.full());
  add_stack(blueprint, routed_path, {config.routed, config.chosen, together, config.renormalized},
            0, std::move(routed));
  if (config.shared_width > 0 && !together) {
    add_stack(blueprint, shared_path, {0, 0, true}, config.routed, std::move(shared));
  }
}

void Mixture::add_stack(Blueprint& blueprint, const ModulePath& path, const RouteShape& shape,
                        int first_logit, Experts experts) {
  const int slots = shape.slots();
  for (const Buffer buffer : {Buffer::shares, Buffer::places, Buffer::sources}) {
    blueprint.reserve_bytes(buffer, slots * sizeof(int32_t));
  }
  blueprint.reserve_bytes(Buffer::runs, slots * sizeof(ExpertTile));
  blueprint.reserve(Buffer::mixed, hidden_, slots);

  const auto add = [&](const std::string& name, Problem problem) {
    return blueprint.add_operation({(path / name).name, std::move(problem)});
  };
  experts.gate_up.desc.experts = experts.down.desc.experts = shape.experts();
  Stack stack{shape,
              first_logit,
              blueprint.reserve(Buffer::projected, experts.down.desc.size_k, slots),
              add("route", RouteProblem{shape}),
              add("gate_proj+up_proj",
                  ExpertLinearProblem{experts.gate_up.desc, shape, Activation::swiglu}),
              add("down_proj", ExpertLinearProblem{experts.down.desc, shape}),
              add("combine", CombineProblem{hidden_, shape})};
  stack.gate_up_matrix = blueprint.add_matrix({stack.gate_up, std::move(experts.gate_up.modules)});
  stack.down_matrix = blueprint.add_matrix({stack.down, std::move(experts.down.modules)});
  stacks_.push_back(stack);
}

void Mixture::forward(const ResidentModel& model, int rows, const RmsNorm& norm) const {
  auto* shares = model.buffer<float>(Buffer::shares);
  auto* places = model.buffer<int32_t>(Buffer::places);
  auto* sources = model.buffer<int32_t>(Buffer::sources);
  auto* runs = model.buffer<ExpertTile>(Buffer::runs);
  auto* inner = model.buffer<Bf16>(Buffer::projected);
  auto* outputs = model.buffer<Bf16>(Buffer::mixed);
  const int stride = router_.input_stride();  // of every matrix that is `hidden_` wide

  router_.forward(model, rows, &norm);
  for (const Stack& stack : stacks_) {
    model.run(stack.route, rows,
              RouteArgs{stack.shape, model.buffer<float>(Buffer::gates) + stack.first_logit,
                        router_.stride(), rows, shares, places, sources, runs});
    model.run(stack.gate_up, rows,
              ExpertLinearArgs{stack.shape, model.matrix(stack.gate_up_matrix), runs, sources,
                               model.buffer<Bf16>(Buffer::normed), stride, rows, Activation::swiglu,
                               inner, stack.inner_stride});
    model.run(stack.down, rows,
              ExpertLinearArgs{stack.shape, model.matrix(stack.down_matrix), runs, nullptr, inner,
                               stack.inner_stride, rows, Activation::none, outputs, stride});
    model.run(stack.combine, rows,
              CombineArgs{stack.shape, shares, places, outputs,
                          model.buffer<float>(Buffer::residual), rows, hidden_, stride});
  }
}

}  // namespace nybble
