#include "models/vision/qwen_vit.h"

#include <cmath>

#include "base/error.h"
#include "models/vision/tower.h"

namespace nybble {
namespace {

VitSpec read_qwen_vit(const Json& vision) {
  VitSpec spec = read_vit(vision, "depth", "num_heads");
  spec.patches.frames = vision["temporal_patch_size"].integer_or(2, 1, 8);
  const int entries = vision["num_position_embeddings"].integer_or(2304, 1, kMaxWidth);
  spec.patches.table_side = static_cast<int>(std::sqrt(entries));
  if (!vision["deepstack_visual_indexes"].items().empty()) {
    vision["deepstack_visual_indexes"].refuse("which is not supported");
  }
  spec.frequencies = patch_frequencies(vision, spec.heads, 10000);
  return spec;
}

Tower record_qwen_vit(Graph& g, const Module& tower, const Json& file, int hidden,
                      const Json& overrides) {
  const Json vision = file["vision_config"];
  const VitSpec spec = read_qwen_vit(vision);
  vision["out_hidden_size"].integer(hidden, hidden);
  const ImageProcessing processing =
      read_image_processing({.placeholder = file["image_token_id"].integer_or(248056, 0, INT32_MAX),
                             .patch = spec.patches.side,
                             .merge = vision["spatial_merge_size"].integer_or(2, 1, kMaxMerge)},
                            read_preprocessor(g.checkpoint().files().folder), overrides);
  const VitNames names{.patch_embedding = "patch_embed.proj",
                       .has_frames = true,
                       .position_embedding = "pos_embed",
                       .blocks = "blocks",
                       .norms = {"norm1", "norm2"},
                       .attention = "attn",
                       .qkv = {"qkv"},
                       .attention_output = "proj",
                       .mlp = {"linear_fc1", "linear_fc2"}};

  const Module merger = tower / "merger";
  Value x = layer_norm(g, merger / "norm", vit(g, tower, names, spec, processing), spec.epsilon);
  x = merge_patches(g, x, processing.merge);
  x = gelu(g, merger, project(g, merger, "linear_fc1", x, x.width), Gelu::exact);
  return {.processing = processing,
          .embeddings = project(g, merger, "linear_fc2", x, hidden, OutputType::f32),
          .has_mrope = true,
          .modules = {tower.full()}};
}

}  // namespace

// The tensors decide whether there is one: exporters drop the tower and leave its config.
void offer_qwen_vit(const Config& config, const Checkpoint& checkpoint, int hidden, Model& model) {
  config.ignore({"vision_config"});
  const Json& file = checkpoint.files().config;
  if (config.outer("language_model_only").boolean_or(false) || !file["vision_config"].present())
    return;
  for (const char* parent : {"model.", ""}) {
    const Module tower{parent, "visual"};
    if (!checkpoint.has_tensors(tower.full() + ".", /*declared=*/true)) continue;
    model.record_tower = [=](Graph& g, const Json& overrides) {
      return record_qwen_vit(g, tower, file, hidden, overrides);
    };
    return;
  }
}

// transformers interleaves the axes whatever mrope_interleaved says.
RotarySections read_mrope_sections(const Config& config) {
  config.ignore({"rope.mrope_interleaved"});
  const Json listed = config.rope("mrope_section");
  if (!listed.present()) return {11, 10};
  const std::vector<Json> sections = listed.items();
  if (sections.size() != 3) listed.refuse("but must have three sizes");
  return {sections[1].integer_or(0, 0, kMaxHeadDim), sections[2].integer_or(0, 0, kMaxHeadDim)};
}

}  // namespace nybble
