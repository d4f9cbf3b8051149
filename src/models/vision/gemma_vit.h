// Gemma 4's vision tower.
#pragma once

#include "models/config.h"
#include "models/model.h"

namespace nybble {

class Checkpoint;

bool has_gemma_vit(const Config& config, const Checkpoint& checkpoint);
// Sets Model::record_tower. The text model multiplies all its embeddings by `embedding_scale`,
// which an image's must not get.
void offer_gemma_vit(const Checkpoint& checkpoint, float embedding_scale, Model& model);

}  // namespace nybble
