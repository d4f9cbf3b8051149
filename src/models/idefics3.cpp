// Idefics3 and SmolVLM: a Llama that sees square tiles through a SigLIP tower.
#include "base/error.h"
#include "models/families.h"
#include "models/vision/tower.h"

namespace nybble {
namespace {

Tower record_siglip(Graph& g, const Json& file, int hidden, const Json& overrides) {
  const Json vision = file["vision_config"];
  VitSpec spec = read_vit(vision, "num_hidden_layers", "num_attention_heads");
  spec.epsilon = static_cast<float>(vision["layer_norm_eps"].number_or(1e-6, 1e-30, 1));
  const auto tile = static_cast<int>(vision["image_size"].integer(1, 4096));
  const int merge = file["scale_factor"].integer_or(2, 1, kMaxMerge);
  if (tile % (spec.patches.side * merge) != 0) {
    vision["image_size"].refuse("which is no multiple of patch_size times scale_factor");
  }
  spec.patches.table_side = tile / spec.patches.side;
  const ImageProcessing processing =
      read_image_processing({.layout = ImageProcessing::Layout::tiled,
                             .placeholder = file["image_token_id"].integer_or(128257, 0, INT32_MAX),
                             .patch = spec.patches.side,
                             .merge = merge,
                             .tile = tile},
                            read_preprocessor(g.checkpoint().files().folder), overrides);
  const VitNames names{.patch_embedding = "embeddings.patch_embedding",
                       .has_frames = false,
                       .position_embedding = "embeddings.position_embedding",
                       .blocks = "encoder.layers",
                       .norms = {"layer_norm1", "layer_norm2"},
                       .attention = "self_attn",
                       .qkv = {"q_proj", "k_proj", "v_proj"},
                       .attention_output = "out_proj",
                       .mlp = {"fc1", "fc2"}};

  const Module tower{"model.", "vision_model"};
  const Module connector{"model.", "connector"};
  Value x = vit(g, tower, names, spec, processing);
  x = merge_patches(g, layer_norm(g, tower / "post_layernorm", x, spec.epsilon), merge);
  return {
      .processing = processing,
      .embeddings = project(g, connector, "modality_projection.proj", x, hidden, OutputType::f32,
                            /*bias=*/false),
      .modules = {tower.full(), connector.full()}};
}

}  // namespace

Model record_idefics3(const Config& config, Graph& g) {
  if (config["model_type"].text_or("llama") != "llama") {
    config["model_type"].refuse("but only llama is supported as this architecture's text model");
  }
  // The rest are left from training, or are defaults for generation that old versions of
  // transformers wrote into every config.
  config.ignore({"vision_config",
                 "scale_factor",
                 "perceiver_config",
                 "pixel_shuffle_factor",
                 "use_resampler",
                 "neftune_noise_alpha",
                 "tie_encoder_decoder",
                 "pruned_heads",
                 "max_length",
                 "min_length",
                 "temperature",
                 "top_k",
                 "top_p",
                 "typical_p",
                 "length_penalty",
                 "repetition_penalty",
                 "num_beams",
                 "num_beam_groups",
                 "num_return_sequences",
                 "add_cross_attention",
                 "diversity_penalty",
                 "do_sample",
                 "early_stopping",
                 "encoder_no_repeat_ngram_size",
                 "is_decoder",
                 "is_encoder_decoder",
                 "no_repeat_ngram_size",
                 "output_scores",
                 "remove_invalid_values",
                 "return_dict_in_generate",
                 "tf_legacy_loss",
                 "torchscript",
                 "use_bfloat16"});
  if (config["qk_layer_norms"].boolean_or(false))
    config["qk_layer_norms"].refuse("which is not supported");
  Model model = record_llama(config, g);
  if (g.checkpoint().has_tensors("model.vision_model.", /*declared=*/true)) {
    model.record_tower = [file = g.checkpoint().files().config,
                          hidden = config.size("hidden_size")](Graph& graph,
                                                               const Json& overrides) {
      return record_siglip(graph, file, hidden, overrides);
    };
  }
  return model;
}

}  // namespace nybble
