#include "models/mtp.h"

#include <algorithm>

#include "checkpoint/draft_weights.h"

namespace nybble {
namespace {

ModulePath path_of(const Blueprint& blueprint, const std::string& name) {
  return {"", blueprint.checkpoint().mtp_prefix() + name};
}

// Ids follow the order of the merges, so common tokens come first. Qwen3.5's Chinese tokens begin
// at about two fifths of its vocabulary.
int short_vocab_of(int vocab) { return std::min(vocab, round_up(vocab * 2 / 5 + 1, 128)); }

OpId add_matrix_operation(Blueprint& blueprint, const ModulePath& path, int rows, int cols,
                          TokenScope scope) {
  const WeightFormat format = blueprint.checkpoint().describe_matrix(path.full(), rows, cols);
  return blueprint.add_operation(
      {path.name, LinearProblem{{format, cols, {rows}}, kF32Output}, scope});
}

MlpLayer make_mlp(Blueprint& blueprint, const ModulePath& path) {
  const std::optional<ExpertsConfig>& experts = blueprint.config().experts;
  if (experts) return Mixture(blueprint, path, *experts);
  return Mlp(blueprint, path);
}

}  // namespace

Mtp::Linear::Linear(Blueprint& blueprint, const ModulePath& path, Buffer from, int rows, int cols,
                    TokenScope scope)
    : stride(blueprint.reserve(from, cols)),
      operation(add_matrix_operation(blueprint, path, rows, cols, scope)),
      matrix(blueprint.add_matrix({operation, {path.full()}})),
      input(blueprint, path.name, from, blueprint.checkpoint().read_input_map(path.full(), cols),
            scope) {}

void Mtp::Linear::forward(const ResidentModel& model, int rows, float* out, int out_stride) const {
  model.run(operation, rows,
            LinearArgs{model.matrix(matrix), input.forward(model, rows), stride, rows, kF32Output,
                       out, out_stride});
}

Mtp::Mtp(Blueprint& blueprint)
    : hidden_(blueprint.config().hidden),
      stride_(blueprint.reserve(Buffer::residual, hidden_)),
      draft_vocab_(short_vocab_of(blueprint.config().vocab)),
      input_(blueprint.add_operation(
          {path_of(blueprint, "pre_fc_norm").name, DraftInputProblem{hidden_}})),
      token_norm_(add_norm_weight(blueprint, path_of(blueprint, "pre_fc_norm_embedding"), hidden_,
                                  NormScale::one_plus)),
      hidden_norm_(add_norm_weight(blueprint, path_of(blueprint, "pre_fc_norm_hidden"), hidden_,
                                   NormScale::one_plus)),
      fc_(blueprint, path_of(blueprint, "fc"), Buffer::mixed, hidden_, 2 * hidden_,
          TokenScope::step),
      input_norm_(blueprint, path_of(blueprint, "layers.0.input_layernorm"), NormScale::one_plus),
      attention_(blueprint, path_of(blueprint, "layers.0.self_attn"), input_norm_,
                 add_rope_frequencies(blueprint), NormScale::one_plus),
      mlp_norm_(blueprint, path_of(blueprint, "layers.0.post_attention_layernorm"),
                NormScale::one_plus),
      mlp_(make_mlp(blueprint, path_of(blueprint, "layers.0.mlp"))),
      final_norm_(blueprint, path_of(blueprint, "norm"), NormScale::one_plus, TokenScope::logits),
      short_head_(blueprint, path_of(blueprint, kDraftHead), Buffer::normed, draft_vocab_, hidden_,
                  TokenScope::logits),
      advance_(blueprint.add_operation(
          {path_of(blueprint, "advance").name, AdvanceProblem{}, TokenScope::logits})) {
  blueprint.reserve_bytes(Buffer::projected, stride_ * sizeof(float));  // for the embeddings
}

void Mtp::write_cache(const ResidentModel& model, const Decoder& decoder, const Step& step,
                      const int32_t* own_rows) const {
  auto* residual = model.buffer<float>(Buffer::residual);
  auto* embedded = model.buffer<float>(Buffer::projected);
  const NormArgs last =
      (own_rows != nullptr ? final_norm_ : decoder.final_norm()).args(model, step.rows);
  decoder.embed(model, step, embedded);
  model.run(input_, step.rows,
            DraftInputArgs{embedded, residual, own_rows, stride_, model.vector(token_norm_),
                           last.weight, model.vector(hidden_norm_), last.epsilon, step.rows,
                           hidden_, model.buffer<Bf16>(Buffer::mixed), fc_.stride});
  fc_.forward(model, step.rows, residual, stride_);
  attention_.write_cache(model, step, input_norm_);
}

void Mtp::complete(const ResidentModel& model, const Step& step) const {
  attention_.attend(model, step);
  std::visit([&](const auto& mlp) { mlp.forward(model, step.rows, mlp_norm_); }, mlp_);
}

void Mtp::compute_logits(const ResidentModel& model, const Decoder& decoder, const int32_t* gather,
                         int rows, int vocab, float* logits, int stride) const {
  final_norm_.forward(model, rows, gather);
  if (vocab == draft_vocab_) return short_head_.forward(model, rows, logits, stride);
  decoder.apply_head(model, rows, logits, stride);
}

}  // namespace nybble
