// What Qwen4 takes over from Qwen3.5.
#pragma once

#include "models/families.h"

namespace nybble {

GatedDeltaSpec read_gated_delta(const Config& config, float epsilon);
AttentionSpec read_gated_attention(const Config& config, const NormSpec& norm);

// Sets Model::record_mtp, if the checkpoint has such a layer. `record` gets the layer's module and
// the size of the draft vocabulary.
void offer_qwen_mtp(const Config& config, const Checkpoint& checkpoint, Model& model,
                    const std::function<void(Graph&, const Module&, int draft_vocab)>& record);

}  // namespace nybble
