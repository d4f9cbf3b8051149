// The vision tower of Qwen3.5 and later.
#pragma once

#include "checkpoint/checkpoint.h"
#include "models/config.h"
#include "models/model.h"

namespace nybble {

// Sets model.record_tower if the checkpoint has one. `hidden` is the text model's width.
void offer_qwen_vit(const Config& config, const Checkpoint& checkpoint, int hidden, Model& model);

// The M-RoPE that goes with it.
RotarySections read_mrope_sections(const Config& config);

}  // namespace nybble
