#include "models/vision/gemma_images.h"

#include "base/error.h"

namespace nybble {
namespace {

Tower record_gemma_tower(Graph& g, const GemmaTower& kind, const Json& file,
                         const EmbeddingSpec& text, float embedding_scale, const Json& overrides) {
  const Json vision = file["vision_config"];
  const auto token = [&](const char* key) {
    return static_cast<Token>(file[key].integer(0, text.vocab - 1));
  };
  ImageProcessing processing =
      read_image_processing({.layout = ImageProcessing::Layout::filled,
                             .placeholder = token("image_token_id"),
                             .patch = vision["patch_size"].integer_or(16, 1, kMaxPatchSide),
                             .merge = vision["pooling_kernel_size"].integer_or(3, 1, kMaxMerge),
                             .opening = token("boi_token_id"),
                             .closing = token("eoi_token_id")},
                            read_preprocessor(g.checkpoint().files().folder), overrides);
  const Module tower{"model.", kind.module};
  const Module projector{"model.", "embed_vision"};
  const auto epsilon = static_cast<float>(vision["rms_norm_eps"].number_or(1e-6, 0, 1));
  Value x = kind.record(g, tower, vision, processing);
  x = rms_norm(g, projector / "norm", x, {.epsilon = epsilon, .weightless = true});
  x = project(g, projector, "embedding_projection", x, text.hidden, OutputType::f32,
              /*bias=*/false);
  return {.processing = processing,
          .embeddings = scaled(g, (projector / "scale").name, x, 1 / embedding_scale),
          .modules = {tower.full(), projector.full()}};
}

}  // namespace

bool has_gemma_tower(const GemmaTower& kind, const Config& config, const Checkpoint& checkpoint) {
  return checkpoint.files().config["vision_config"].present() &&
         !config.outer("language_model_only").boolean_or(false) &&
         checkpoint.has_tensors(format_text("model.{}.", kind.module), /*declared=*/true);
}

void offer_gemma_tower(const GemmaTower& kind, const Checkpoint& checkpoint, float embedding_scale,
                       Model& model) {
  model.record_tower = [=, file = checkpoint.files().config, text = model.embedding](
                           Graph& g, const Json& overrides) {
    return record_gemma_tower(g, kind, file, text, embedding_scale, overrides);
  };
}

}  // namespace nybble
