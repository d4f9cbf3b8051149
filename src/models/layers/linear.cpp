// Linear layers, and the MLP and the head that are made of them.
#include <algorithm>
#include <utility>

#include "checkpoint/slicing.h"
#include "graph/binding.h"
#include "models/layers/layers.h"
#include "models/layers/sharding.h"

namespace nybble {
namespace {

// Matrices that run as one.
struct Gemm {
  std::string name;
  Weight weight;
  std::optional<InputMap> map;
};

std::vector<Gemm> group_into_gemms(Checkpoint& checkpoint, const Module& owner, int size_k,
                                   const LinearSpec& spec) {
  std::vector<Gemm> gemms;
  auto part = spec.parts.begin();
  for (Matrix& matrix : matrices_of(owner, size_k, spec)) {
    const WeightFormat format = checkpoint.loaded_format(matrix);
    std::optional<InputMap> map = checkpoint.read_input_map(matrix);
    if (map) map = slice_input_map(std::move(*map), matrix);
    if (gemms.empty() || gemms.back().weight.desc.format != format || gemms.back().map != map) {
      gemms.push_back({(owner / part->name).name, {{format, size_k}}, std::move(map)});
    } else {
      gemms.back().name += "+" + part->name;
    }
    gemms.back().weight.desc.part_sizes.push_back(matrix.loaded_n());
    gemms.back().weight.matrices.push_back(std::move(matrix));
    ++part;
  }
  return gemms;
}

Value mapped_input(Graph& g, const Gemm& gemm, Value x) {
  if (!gemm.map) return x;
  const VectorId sources = g.add_indices(gemm.map->sources);
  const VectorId factors = g.add_constant(gemm.map->factors);
  const Value out = g.add_value(Scalar::bf16, x.width);
  g.record({.name = gemm.name + ".rearrange",
            .module = gemm.weight.matrices.front().module,
            .problem = RearrangeProblem{x.width},
            .reads = {x},
            .writes = {out},
            .bind = [=](const Binding& at) {
              return RearrangeArgs{.x = at.value<Bf16>(x),
                                   .sources = at.indices(sources),
                                   .factors = at.vector(factors),
                                   .out = at.value<Bf16>(out),
                                   .num_tokens = at.step.num_tokens,
                                   .width = x.width,
                                   .stride = x.stride()};
            }});
  return out;
}

// The parts' biases, one after another. Of the terms of a sum, only the first has them.
VectorId add_bias(Graph& g, const Weight& weight) {
  const auto read = [matrices = weight.matrices](Checkpoint& checkpoint) {
    std::vector<float> bias;
    for (const Matrix& matrix : matrices) {
      std::vector<float> part = slice_values(checkpoint.read_floats(bias_of(matrix)), matrix.rows);
      if (matrix.columns && matrix.columns->first != 0) part.assign(part.size(), 0);
      bias.insert(bias.end(), part.begin(), part.end());
    }
    return bias;
  };
  return g.add_vector(Vector{static_cast<size_t>(weight.desc.size_n()), read});
}

// Writes `out` from that column on.
void record_gemm(Graph& g, const Gemm& gemm, Value input, const Epilogue& epilogue, Value out,
                 int column = 0) {
  input.expect(Scalar::bf16);
  const Value x = mapped_input(g, gemm, input);
  const auto bias = epilogue.bias ? std::optional(add_bias(g, gemm.weight)) : std::nullopt;
  g.record({.name = gemm.name,
            .module = gemm.weight.matrices.front().module,
            .problem = LinearProblem{gemm.weight.desc, epilogue},
            .reads = {x},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  const Epilogue& fused = at.problem().as<LinearProblem>().epilogue;
                  return LinearArgs{
                      .weight = at.weight(),
                      .x = at.value<Bf16>(x),
                      .x_stride = x.stride(),
                      .num_tokens = at.step.num_tokens,
                      .epilogue = fused,
                      .out = at.value<std::byte>(out) + column * fused.element_bytes(),
                      .out_stride = out.stride(),
                      .bias = at.vector(bias)};
                },
            .weight = g.add_weight(gemm.weight)});
}

// The first half of an MLP. A gate is applied in the epilogue if the two can be one GEMM.
Value activated(Graph& g, const Module& module, Value x, const MlpSpec& spec, Slice own) {
  const int width = own.count;
  LinearSpec projections{
      {{"gate_proj", spec.intermediate, {own}}, {"up_proj", spec.intermediate, {own}}}};
  if (!takes_gate(spec.activation)) projections.parts.erase(projections.parts.begin());
  std::vector<Gemm> gemms = group_into_gemms(g.checkpoint(), module, x.width, projections);
  const Value out = g.add_value(Scalar::bf16, width);
  if (gemms.size() == 1) {
    gemms[0].weight.desc.interleaved = takes_gate(spec.activation);
    record_gemm(g, gemms[0], x, {.activation = spec.activation}, out);
    return out;
  }
  const Value gate = g.add_value(Scalar::bf16, width);
  record_gemm(g, gemms[0], x, kBf16Output, gate);
  record_gemm(g, gemms[1], x, kBf16Output, out);
  apply_gate(g, module, spec.activation, gate, out);
  return out;
}

}  // namespace

std::vector<Matrix> matrices_of(const Module& owner, int size_k, const LinearSpec& spec) {
  std::vector<std::string> modules;
  modules.reserve(spec.parts.size());
  for (const LinearSpec::Part& part : spec.parts) modules.push_back((owner / part.name).full());
  std::vector<Matrix> matrices;
  matrices.reserve(modules.size());
  for (size_t part = 0; part < modules.size(); ++part) {
    matrices.push_back({.module = modules[part],
                        .size_n = spec.parts[part].size_n,
                        .size_k = std::max(size_k, spec.inputs.all),
                        .role = spec.role,
                        .has_bias = spec.bias || spec.bias_is_read_elsewhere,
                        .fused = modules.size() > 1 ? modules : std::vector<std::string>{},
                        .kernel = spec.kernel,
                        .is_bare = spec.is_bare,
                        .narrowed = owner.narrowed,
                        .rows = spec.parts[part].rows});
    Matrix& matrix = matrices.back();
    if (matrix.loaded_n() == matrix.size_n) matrix.rows.clear();
    if (size_k < matrix.size_k) matrix.columns = Slice{spec.inputs.first, size_k};
  }
  return matrices;
}

Value linear(Graph& g, const Module& owner, Value x, const LinearSpec& spec) {
  const std::vector<Gemm> gemms = group_into_gemms(g.checkpoint(), owner, x.width, spec);
  int width = 0;
  for (const Gemm& gemm : gemms) width += gemm.weight.desc.size_n();
  const Value out = g.add_value(spec.dtype == OutputType::f32 ? Scalar::f32 : Scalar::bf16, width);
  int column = 0;
  for (const Gemm& gemm : gemms) {
    record_gemm(g, gemm, x, {.bias = spec.bias, .dtype = spec.dtype}, out, column);
    column += gemm.weight.desc.size_n();
  }
  return x.width < spec.inputs.all ? g.as_term(out) : out;
}

void apply_gate(Graph& g, const Module& module, Activation activation, Value gates, Value up) {
  g.record({.name = (module / std::string(activation_name(activation))).name,
            .module = module.full(),
            .problem = SwigluProblem{up.width, activation},
            .reads = {gates, up},
            .writes = {up},
            .bind = [=](const Binding& at) {
              return SwigluArgs{.gate = at.value<Bf16>(gates),
                                .up = at.value<Bf16>(up),
                                .out = at.value<Bf16>(up),
                                .num_tokens = at.step.num_tokens,
                                .width = up.width,
                                .stride = up.stride(),
                                .activation = activation};
            }});
}

Value mlp(Graph& g, const Module& module, Value x, const MlpSpec& spec) {
  LinearSpec down{{{"down_proj", x.width}}};
  const Slice own = share_inputs(g, matrices_of(module, spec.intermediate, down).front());
  down.inputs = {own.first, spec.intermediate};
  return linear(g, module, activated(g, module, x, spec, own), down);
}

Value logits(Graph& g, const std::string& name, Value x, const Matrix& head, bool accumulate) {
  const int vocab = head.loaded_n();
  const std::optional<int> unit = gathered_unit(g, vocab);
  Matrix own = head;
  if (unit) own.rows = {g.shard().part_of(vocab, *unit)};
  const WeightDesc desc{g.checkpoint().loaded_format(own), own.size_k, {own.loaded_n()}};
  const Gemm gemm{name, Weight{desc, {own}}, g.checkpoint().read_input_map(own)};
  const Value out = g.add_logits(vocab);
  record_gemm(g, gemm, x, {.dtype = OutputType::f32, .accumulate = accumulate}, out,
              unit ? own.rows.front().first : 0);
  if (unit) g.gather(name, out, *unit);
  return out;
}

}  // namespace nybble
