#include "models/layers.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace nybble {
namespace {

// Matrices fuse where this is equal.
struct MatrixKind {
  WeightFormat format;
  std::optional<InputMap> map;

  bool operator==(const MatrixKind&) const = default;
};

MatrixKind describe(Blueprint& blueprint, const ModulePath& path, int rows, int cols) {
  Checkpoint& checkpoint = blueprint.checkpoint();
  return {checkpoint.describe_matrix(path.full(), rows, cols),
          checkpoint.read_input_map(path.full(), cols)};
}

Epilogue epilogue_of(Buffer buffer, const WeightDesc& desc) {
  if (desc.interleaved) return kSwigluOutput;
  if (buffer == Buffer::residual) return kResidualAdd;
  return buffer == Buffer::gates ? kF32Output : kBf16Output;
}

Projection output_projection(Blueprint& blueprint, const ModulePath& owner, std::string name,
                             Buffer input, int cols) {
  return {blueprint,
          owner,
          {{{std::move(name), blueprint.config().hidden}}, input, cols, Buffer::residual}};
}

Projection input_projection(Blueprint& blueprint, const ModulePath& owner,
                            std::vector<ProjectionPart> parts, Buffer output = Buffer::projected,
                            bool gated = false) {
  return {blueprint,
          owner,
          {std::move(parts), Buffer::normed, blueprint.config().hidden, output, gated}};
}

AttentionShape attention_shape(const Blueprint& blueprint) {
  const ModelConfig& config = blueprint.config();
  return {config.query_heads, config.kv_heads,        config.head_dim,
          config.rotary_dim,  config.gated_attention, blueprint.needs().kv_format};
}

}  // namespace

VectorId add_norm_weight(Blueprint& blueprint, const ModulePath& path, int size, NormScale scale) {
  return blueprint.add_vector(size,
                              [tensor = path.full() + ".weight", size, scale](Checkpoint& from) {
                                std::vector<float> weight = from.read_floats(tensor, {size});
                                if (scale == NormScale::one_plus) {
                                  for (float& value : weight) value += 1.0F;
                                }
                                return weight;
                              });
}

RmsNorm::RmsNorm(Blueprint& blueprint, const ModulePath& path, NormScale scale, TokenScope scope)
    : cols_(blueprint.config().hidden),
      stride_(blueprint.reserve(Buffer::normed, cols_)),
      epsilon_(blueprint.config().norm_epsilon),
      operation_(blueprint.add_operation({path.name, NormProblem{cols_}, scope})),
      weight_(add_norm_weight(blueprint, path, cols_, scale)) {
  blueprint.last_norm = static_cast<int>(operation_);
}

void RmsNorm::forward(const ResidentModel& model, int rows, const int32_t* gather) const {
  model.run(operation_, rows, args(model, rows, gather));
}

NormArgs RmsNorm::args(const ResidentModel& model, int rows, const int32_t* gather) const {
  return {
      model.buffer<float>(Buffer::residual), gather, model.vector(weight_), epsilon_, rows, cols_,
      model.buffer<Bf16>(Buffer::normed),    stride_};
}

MatrixInput::MatrixInput(Blueprint& blueprint, const std::string& matrix_name, Buffer buffer,
                         std::optional<InputMap> map, TokenScope scope)
    : buffer_(buffer) {
  if (!map) return;
  const auto cols = static_cast<int>(map->sources.size());
  mapping_ = {blueprint.add_operation({matrix_name + ".rearrange", RearrangeProblem{cols}, scope}),
              blueprint.add_indices(map->sources),
              blueprint.add_vector(
                  cols, [factors = std::move(map->factors)](Checkpoint&) { return factors; }),
              cols, blueprint.reserve(Buffer::rearranged, cols)};
}

const Bf16* MatrixInput::forward(const ResidentModel& model, int rows) const {
  const Bf16* x = model.buffer<Bf16>(buffer_);
  if (!mapping_) return x;
  auto* out = model.buffer<Bf16>(Buffer::rearranged);
  model.run(mapping_->operation, rows,
            RearrangeArgs{x, model.indices(mapping_->sources), model.vector(mapping_->factors), out,
                          rows, mapping_->cols, mapping_->stride});
  return out;
}

Projection::Projection(Blueprint& blueprint, const ModulePath& owner, const Spec& spec)
    : output_(spec.output), in_stride_(blueprint.reserve(spec.input, spec.cols)) {
  struct Fused {
    std::string name;
    MatrixKind kind;
    WeightDesc desc;
    std::vector<std::string> modules;
  };
  std::vector<Fused> matrices;
  for (const ProjectionPart& part : spec.parts) {
    const ModulePath path = owner / part.name;
    const MatrixKind kind = describe(blueprint, path, part.rows, spec.cols);
    if (matrices.empty() || matrices.back().kind != kind) {
      matrices.push_back({path.name, kind, {kind.format, spec.cols, {}, spec.gated}, {}});
    } else {
      matrices.back().name += "+" + part.name;
    }
    matrices.back().desc.part_sizes.push_back(part.rows);
    matrices.back().modules.push_back(path.full());
  }
  int column = 0;
  for (Fused& matrix : matrices) {
    const MatrixInput input(blueprint, matrix.name, spec.input, std::move(matrix.kind.map));
    const Epilogue epilogue = epilogue_of(output_, matrix.desc);
    Operation linear{matrix.name, LinearProblem{matrix.desc, epilogue}};
    if (spec.input == Buffer::normed && pieces_.empty() && !input.is_mapped())
      linear.norm = blueprint.last_norm;
    const OpId operation = blueprint.add_operation(linear);
    pieces_.push_back(
        {input, operation, blueprint.add_matrix({operation, std::move(matrix.modules)}), column});
    column += epilogue.outputs(matrix.desc);
  }
  out_stride_ = blueprint.reserve(output_, column);
}

LinearArgs Projection::args(const ResidentModel& model, int rows, const Piece& piece) const {
  const Epilogue kind = epilogue_of(output_, model.matrix(piece.matrix)->desc);
  const size_t element_bytes = kind.element_bytes();
  return {model.matrix(piece.matrix),
          piece.input.forward(model, rows),
          in_stride_,
          rows,
          kind,
          model.buffer<std::byte>(output_) + piece.first_column * element_bytes,
          out_stride_};
}

void Projection::link(Blueprint& blueprint, std::optional<int> Operation::*field,
                      const Projection& other) const {
  for (const Projection* each : {this, &other}) {
    if (each->pieces_.size() != 1 || each->pieces_[0].input.is_mapped()) return;
  }
  std::optional<int>& linked = blueprint.operation(pieces_[0].operation).*field;
  if (!linked) linked = static_cast<int>(other.pieces_[0].operation);
}

Fusions Projection::fusions(const ResidentModel& model, int rows) const {
  return model.fusions(pieces_.front().operation, rows);
}

void Projection::forward(const ResidentModel& model, int rows, const RmsNorm* norm,
                         const Projection* next) const {
  const Fusions fused = fusions(model, rows);
  const bool with_norm = norm != nullptr && fused.norm;
  const bool with_next = next != nullptr && (fused.sibling || fused.next);
  const NormArgs norm_args = with_norm ? norm->args(model, rows) : NormArgs{};
  const LinearArgs next_args = with_next ? next->args(model, rows, next->pieces_[0]) : LinearArgs{};

  if (norm != nullptr && !with_norm) norm->forward(model, rows);
  for (const Piece& piece : pieces_) {
    LinearArgs launch = args(model, rows, piece);
    if (with_norm && &piece == pieces_.data()) launch.norm = &norm_args;
    if (with_next) (fused.next ? launch.next : launch.sibling) = &next_args;
    model.run(piece.operation, rows, launch);
  }
  if (next != nullptr && !with_next) next->forward(model, rows);
}

Mlp::Mlp(Blueprint& blueprint, const ModulePath& path) : width_(blueprint.config().mlp_width) {
  const ProjectionPart gate{"gate_proj", width_};
  const ProjectionPart up{"up_proj", width_};
  const auto kind_of = [&](const ProjectionPart& part) {
    return describe(blueprint, path / part.name, width_, blueprint.config().hidden);
  };
  if (kind_of(gate) == kind_of(up)) {
    gate_and_up_.push_back(
        input_projection(blueprint, path, {gate, up}, Buffer::projected, /*gated=*/true));
  } else {
    gate_and_up_.push_back(input_projection(blueprint, path, {gate}));
    gate_and_up_.push_back(input_projection(blueprint, path, {up}, Buffer::mixed));
    swiglu_ = blueprint.add_operation({(path / "swiglu").name, SwigluProblem{width_}});
  }
  down_ = output_projection(blueprint, path, "down_proj", Buffer::projected, width_);
  if (!swiglu_) gate_and_up_.front().link(blueprint, &Operation::next, *down_);
}

void Mlp::forward(const ResidentModel& model, int rows, const RmsNorm& norm) const {
  gate_and_up_.front().forward(model, rows, &norm, swiglu_ ? &gate_and_up_.back() : &*down_);
  if (!swiglu_) return;
  auto* gate = model.buffer<Bf16>(Buffer::projected);
  model.run(*swiglu_, rows,
            SwigluArgs{gate, model.buffer<Bf16>(Buffer::mixed), gate, rows, width_,
                       gate_and_up_.front().stride()});
  down_->forward(model, rows);
}

Attention::Attention(Blueprint& blueprint, const ModulePath& path, const RmsNorm& norm,
                     VectorId frequencies, std::optional<NormScale> head_norm)
    : shape_(attention_shape(blueprint)),
      epsilon_(blueprint.config().norm_epsilon),
      frequencies_(frequencies),
      qkv_(input_projection(blueprint, path,
                            {{"q_proj", shape_.key_column()},
                             {"k_proj", shape_.kv_heads * shape_.head_dim},
                             {"v_proj", shape_.kv_heads * shape_.head_dim}})),
      rope_cache_(blueprint.add_operation({(path / "rope_cache").name, RopeCacheProblem{shape_}})),
      attention_(blueprint.add_operation(
          {(path / "attention").name, AttentionProblem{shape_}, TokenScope::sequence})),
      out_(output_projection(blueprint, path, "o_proj", Buffer::mixed,
                             shape_.query_heads * shape_.head_dim)) {
  if (head_norm) {
    query_norm_ = add_norm_weight(blueprint, path / "q_norm", shape_.head_dim, *head_norm);
    key_norm_ = add_norm_weight(blueprint, path / "k_norm", shape_.head_dim, *head_norm);
  }
  cache_ = blueprint.add_cache({path.full(), norm.weight(), key_norm_}, shape_.block_bytes());
}

void Attention::forward(const ResidentModel& model, const Step& step, const RmsNorm& norm) const {
  write_cache(model, step, norm);
  attend(model, step);
}

void Attention::write_cache(const ResidentModel& model, const Step& step,
                            const RmsNorm& norm) const {
  auto* qkv = model.buffer<Bf16>(Buffer::projected);
  const KvCache& cache = model.cache(cache_);
  qkv_.forward(model, step.rows, &norm);
  model.run(
      rope_cache_, step.rows,
      RopeCacheArgs{shape_, qkv, qkv_.stride(), step.rows, step.positions, step.slot_mapping,
                    model.vector(frequencies_), query_norm_ ? model.vector(*query_norm_) : nullptr,
                    key_norm_ ? model.vector(*key_norm_) : nullptr, epsilon_, cache});
}

void Attention::attend(const ResidentModel& model, const Step& step) const {
  for (const Batch& batch : {step.decodes, step.prefills}) {
    if (batch.count == 0) continue;
    model.run(
        attention_, batch.max_query_len,
        AttentionArgs{shape_, batch, model.buffer<Bf16>(Buffer::projected), qkv_.stride(),
                      model.cache(cache_), model.buffer<Bf16>(Buffer::mixed), out_.input_stride()});
  }
  out_.forward(model, step.rows);
}

GatedDeltaNet::GatedDeltaNet(Blueprint& blueprint, const ModulePath& path)
    : name_(path.name),
      shape_{blueprint.config().delta_key_heads, blueprint.config().delta_value_heads},
      epsilon_(blueprint.config().norm_epsilon),
      ab_(input_projection(blueprint, path,
                           {{"in_proj_a", shape_.value_heads}, {"in_proj_b", shape_.value_heads}},
                           Buffer::gates)),
      qkvz_(blueprint, path,
            {.parts = {{"in_proj_qkv", shape_.channels()},
                       {"in_proj_z", shape_.value_heads * kDeltaHeadDim}},
             .input = Buffer::normed,
             .cols = blueprint.config().hidden,
             .output = Buffer::projected}),
      delta_rule_(blueprint.add_operation(
          {(path / "gated_delta").name, GatedDeltaProblem{shape_}, TokenScope::sequence})),
      out_(output_projection(blueprint, path, "out_proj", Buffer::mixed,
                             shape_.value_heads * kDeltaHeadDim)),
      norm_weight_(add_norm_weight(blueprint, path / "norm", kDeltaHeadDim, NormScale::plain)),
      conv_state_(blueprint.add_state(shape_.conv_slot_elements() * sizeof(Bf16))),
      state_(blueprint.add_state(shape_.state_slot_elements() * sizeof(float))) {
  qkvz_.link(blueprint, &Operation::sibling, ab_);
  const std::string module = path.full();
  const int channels = shape_.channels();
  const int heads = shape_.value_heads;
  conv_weight_ = blueprint.add_vector(channels * kConvWidth, [=](Checkpoint& from) {
    return from.read_floats(module + ".conv1d.weight", {channels, 1, kConvWidth});
  });
  decay_rate_ = blueprint.add_vector(heads, [=](Checkpoint& from) {
    std::vector<float> rates = from.read_floats(module + ".A_log", {heads});
    for (float& rate : rates) rate = -std::exp(rate);
    return rates;
  });
  dt_bias_ = blueprint.add_vector(
      heads, [=](Checkpoint& from) { return from.read_floats(module + ".dt_bias", {heads}); });
}

void GatedDeltaNet::forward(const ResidentModel& model, const Step& step,
                            const RmsNorm& norm) const {
  // Apart, the narrow one goes first, so that the wide one fetches its weights meanwhile.
  const bool fused = qkvz_.fusions(model, step.rows).count() > 0;
  (fused ? qkvz_ : ab_).forward(model, step.rows, &norm, fused ? &ab_ : &qkvz_);
  if (step.verifies()) {
    verify(model, step.verified, step.verified_count);
  } else {
    for (const Batch& batch : {step.decodes, step.prefills}) {
      if (batch.count > 0) model.run(delta_rule_, batch.max_query_len, args(model, batch));
    }
  }
  out_.forward(model, step.rows);
}

void GatedDeltaNet::describe_verification(Blueprint& blueprint) {
  verification_ = {blueprint.add_operation({name_ + ".gated_delta_verify",
                                            GatedDeltaVerifyProblem{shape_}, TokenScope::logits}),
                   blueprint.add_log(shape_.channels() * sizeof(Bf16)),
                   blueprint.add_log(DeltaLogRow{shape_}.width() * sizeof(float))};
}

void GatedDeltaNet::verify(const ResidentModel& model, const VerifiedSpan* sequences,
                           int count) const {
  model.run(
      verification_.operation, count,
      GatedDeltaVerifyArgs{args(model, {}), sequences, count, model.log<Bf16>(verification_.inputs),
                           model.log<float>(verification_.updates)});
}

GatedDeltaArgs GatedDeltaNet::args(const ResidentModel& model, const Batch& batch) const {
  return {shape_,
          batch,
          model.buffer<Bf16>(Buffer::projected),
          qkvz_.stride(),
          model.buffer<float>(Buffer::gates),
          ab_.stride(),
          model.vector(conv_weight_),
          model.vector(decay_rate_),
          model.vector(dt_bias_),
          model.vector(norm_weight_),
          epsilon_,
          model.state<Bf16>(conv_state_),
          model.state<float>(state_),
          model.buffer<Bf16>(Buffer::mixed),
          out_.input_stride()};
}

std::vector<float> rope_frequencies(const ModelConfig& config) {
  std::vector<float> frequencies(config.rotary_dim / 2);
  for (int pair = 0; pair < config.rotary_dim / 2; ++pair) {
    double frequency = std::pow(config.rope_theta, -2.0 * pair / config.rotary_dim);
    if (const auto& llama3 = config.llama3_rope) {
      // Pairs that turn often within the original context stay; slow ones are stretched.
      const double turns = llama3->original_positions * frequency / (2 * std::numbers::pi);
      const double low = llama3->low_frequency_factor;
      const double high = llama3->high_frequency_factor;
      const double kept = turns >= high ? 1 : turns <= low ? 0 : (turns - low) / (high - low);
      frequency *= kept + (1 - kept) / llama3->factor;
    }
    frequencies[pair] = static_cast<float>(frequency);
  }
  return frequencies;
}

VectorId add_rope_frequencies(Blueprint& blueprint) {
  return blueprint.add_vector(blueprint.config().rotary_dim / 2,
                              [](Checkpoint& from) { return rope_frequencies(from.config()); });
}

}  // namespace nybble
