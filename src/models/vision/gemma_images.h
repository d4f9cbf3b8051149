// Gemma 4's images, which go through one of two kinds of tower.
#pragma once

#include "models/config.h"
#include "models/model.h"
#include "models/vision/tower.h"

namespace nybble {

struct GemmaTower {
  const char* module;
  // Gives an FP32 row for each token, in Stage::projector. It may adapt `processing` to itself.
  Value (*record)(Graph& g, const Module& tower, const Json& vision, ImageProcessing& processing);
};
extern const GemmaTower kGemmaVit;
extern const GemmaTower kGemmaEmbedder;

bool has_gemma_tower(const GemmaTower& kind, const Config& config, const Checkpoint& checkpoint);
// Sets Model::record_tower. The text model multiplies all its embeddings by `embedding_scale`,
// which an image's must not get.
void offer_gemma_tower(const GemmaTower& kind, const Checkpoint& checkpoint, float embedding_scale,
                       Model& model);

}  // namespace nybble
