#include "models/decoder.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"

namespace nybble {
namespace {

MlpLayer make_mlp(Blueprint& blueprint, int layer, const ModulePath& path) {
  const std::optional<ExpertsConfig>& experts = blueprint.config().experts;
  if (!experts || std::ranges::count(experts->dense_layers, layer) != 0)
    return Mlp(blueprint, path);
  return Mixture(blueprint, path, *experts);
}

std::optional<InputMap> head_map(Blueprint& blueprint) {
  if (blueprint.config().tied_head) return std::nullopt;
  return blueprint.checkpoint().read_input_map("lm_head", blueprint.config().hidden);
}

}  // namespace

Decoder::Decoder(Blueprint& blueprint, NormScale norm_scale, const MakeMixer& make_mixer)
    : stride_(blueprint.reserve(Buffer::residual, blueprint.config().hidden)),
      embedding_(add_table(blueprint, {blueprint.checkpoint().prefix(), "embed_tokens"}, false)),
      blocks_(add_blocks(blueprint, norm_scale, make_mixer)),
      final_norm_(blueprint, {blueprint.checkpoint().prefix(), "norm"}, norm_scale,
                  TokenScope::logits),
      head_(add_head(blueprint, embedding_)),
      head_input_(blueprint, "lm_head", Buffer::normed, head_map(blueprint), TokenScope::logits),
      sample_(blueprint.add_operation(
          {"sample", SampleProblem{blueprint.config().vocab}, TokenScope::logits})) {}

// A matrix with a row for each token.
Decoder::Matrix Decoder::add_table(Blueprint& blueprint, const ModulePath& path, bool head) {
  const ModelConfig& config = blueprint.config();
  const WeightFormat format =
      blueprint.checkpoint().describe_matrix(path.full(), config.vocab, config.hidden);
  const WeightDesc table{format, config.hidden, {config.vocab}};
  Operation operation{path.name, EmbedProblem{table}};
  if (head) {
    operation.problem = LinearProblem{table, kF32Output};
    operation.scope = TokenScope::logits;
  } else if (blueprint.checkpoint().read_input_map(path.full(), config.hidden)) {
    fail(
        "{} has reordered or scaled columns, which an embedding cannot have; export it unquantized",
        path.full());
  }
  const OpId id = blueprint.add_operation(operation);
  return {id, blueprint.add_matrix({id, {path.full()}})};
}

std::vector<Decoder::Block> Decoder::add_blocks(Blueprint& blueprint, NormScale norm_scale,
                                                const MakeMixer& make_mixer) {
  std::vector<Block> blocks;
  for (int layer = 0; layer < std::ssize(blueprint.config().layers); ++layer) {
    const std::string prefix = format_text("{}layers.{}.", blueprint.checkpoint().prefix(), layer);
    const size_t known_operations = blueprint.needs().operations.size();
    const RmsNorm input_norm(blueprint, {prefix, "input_layernorm"}, norm_scale);
    blocks.push_back({input_norm, make_mixer(layer, prefix, input_norm),
                      RmsNorm(blueprint, {prefix, "post_attention_layernorm"}, norm_scale),
                      make_mlp(blueprint, layer, {prefix, "mlp"})});
    blocks.back().distinct = blueprint.needs().operations.size() > known_operations;
  }
  return blocks;
}

Decoder::Matrix Decoder::add_head(Blueprint& blueprint, const Matrix& embedding) {
  if (!blueprint.config().tied_head) return add_table(blueprint, {"", "lm_head"}, true);
  const int owner = static_cast<int>(embedding.operation);
  const WeightDesc table = blueprint.needs().operations[owner].problem.weight();
  return {blueprint.add_operation(
              {"lm_head", LinearProblem{table, kF32Output}, TokenScope::logits, owner}),
          embedding.id};
}

void Decoder::embed(const ResidentModel& model, const Step& step, float* out) const {
  model.run(embedding_.operation, step.rows,
            EmbedArgs{model.matrix(embedding_.id), step.tokens, step.rows, out, stride_});
}

void Decoder::forward(const ResidentModel& model, const Step& step, Blocks blocks) const {
  embed(model, step, model.buffer<float>(Buffer::residual));
  for (const Block& block : blocks_) {
    if (blocks == Blocks::distinct && !block.distinct) continue;
    std::visit([&](const auto& mixer) { mixer.forward(model, step, block.input_norm); },
               block.mixer);
    std::visit([&](const auto& mlp) { mlp.forward(model, step.rows, block.mlp_norm); }, block.mlp);
  }
}

void Decoder::compute_logits(const ResidentModel& model, const int32_t* gather, int rows,
                             float* logits, int stride) const {
  final_norm_.forward(model, rows, gather);
  apply_head(model, rows, logits, stride);
}

void Decoder::apply_head(const ResidentModel& model, int rows, float* logits, int stride) const {
  model.run(head_.operation, rows,
            LinearArgs{model.matrix(head_.id), head_input_.forward(model, rows), stride_, rows,
                       kF32Output, logits, stride});
}

void Decoder::sample(const ResidentModel& model, const SampleArgs& args) const {
  model.run(sample_, args.num_tokens, args);
}

void Decoder::describe_verification(Blueprint& blueprint, int drafts) {
  blueprint.set_max_drafts(drafts);
  for (Block& block : blocks_) {
    if (auto* mixer = std::get_if<GatedDeltaNet>(&block.mixer))
      mixer->describe_verification(blueprint);
  }
  accept_ = blueprint.add_operation({"accept_drafts", AcceptProblem{}, TokenScope::logits});
}

void Decoder::accept(const ResidentModel& model, const AcceptArgs& args) const {
  model.run(accept_, args.logit_rows, args);
}

void Decoder::settle(const ResidentModel& model, const VerifiedSpan* sequences, int count) const {
  for (const Block& block : blocks_) {
    if (const auto* mixer = std::get_if<GatedDeltaNet>(&block.mixer))
      mixer->verify(model, sequences, count);
  }
}

Decoder describe_model(Blueprint& blueprint) {
  switch (blueprint.config().family) {
    case Family::llama:
      return describe_llama(blueprint);
    case Family::qwen3:
      return describe_qwen3(blueprint);
    case Family::qwen3_5:
      return describe_qwen3_5(blueprint);
  }
  throw std::logic_error("a model family has no description");
}

}  // namespace nybble
