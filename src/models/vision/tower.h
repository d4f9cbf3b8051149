// The layers of vision towers. As in layers.h, each records its operations and returns its output.
#pragma once

#include <string>
#include <vector>

#include "media/image_processing.h"
#include "models/layers/layers.h"

namespace nybble {

inline constexpr int kMaxMerge = 8;
inline constexpr int kMaxPatchSide = 64;

// What recording a tower returns.
struct Tower {
  ImageProcessing processing;
  Value embeddings;  // FP32, a row for each of the image's tokens
  bool has_mrope = false;
  std::vector<std::string>
      modules;  // the trees of modules that it has read, such as "model.visual"

  size_t embedding_bytes() const { return sizeof(float) * embeddings.stride(); }
};

// A transformer over patches, with LayerNorm before each branch and a bias in every layer.
struct VitSpec {
  PatchShape patches;
  PatchHeads heads;
  int depth = 0;
  int intermediate = 0;
  float epsilon = 1e-6F;
  Gelu activation = Gelu::tanh;
  std::vector<float> frequencies;  // of 2-D RoPE, if it has that
};

// Reads the keys of a vision_config that all such towers have. Those that it names differently are
// given. Throws for a size that no kernel takes.
VitSpec read_vit(const Json& vision, const char* depth_key, const char* heads_key);

// The names of a tower's modules.
struct VitNames {
  const char* patch_embedding;
  bool has_frames;  // in that convolution
  const char* position_embedding;
  const char* blocks;
  // In a block.
  const char* norms[2];
  const char* attention;
  std::vector<std::string> qkv;  // one fused matrix, or three
  const char* attention_output;
  const char* mlp[2];
};

// Begins Stage::tower. FP32: the residual stream after the last block.
Value vit(Graph& g, const Module& tower, const VitNames& names, const VitSpec& spec,
          const ImageProcessing& processing);

// Its parts, for a tower of another kind.
inline float small_dummy(float draw) { return 0.2F * (draw - 0.5F); }
std::vector<float> patch_frequencies(const Json& vision, const PatchHeads& heads,
                                     double default_theta);
struct Patches {
  Value inputs;
  Value residual;
};
Patches patchify(Graph& g, const Module& owner, VectorId table, const PatchShape& shape,
                 const ImageProcessing& processing);
// An embedding for each column of patches, and one for each row.
struct AxisTable {
  std::string name;
  Json size;  // the key that gives the entries of an axis
  int default_size = 0;
  bool alternates = false;  // it is stored as [size, 2, width], and not [2, size, width]
};
Patches patchify_by_axis(Graph& g, const Module& owner, const AxisTable& table, PatchShape shape,
                         const ImageProcessing& processing);
Value attend_patches(Graph& g, const Module& module, Value qkv, const VitSpec& spec);

// BF16, from the residual stream.
Value layer_norm(Graph& g, const Module& module, Value x, float epsilon);
// Begins Stage::projector, with one row for the patches of each token. They lie together already.
Value merge_patches(Graph& g, Value x, int merge);
// One matrix of a tower.
Value project(Graph& g, const Module& owner, const std::string& name, Value x, int width,
              OutputType dtype = OutputType::bf16, bool bias = true);
Value gelu(Graph& g, const Module& owner, Value x, Gelu form);

}  // namespace nybble
