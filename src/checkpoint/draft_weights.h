// A checkpoint as its drafter sees it. A draft cannot change the output, so its weights may be
// cheaper than the stored ones.
#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace nybble {

// After mtp_prefix(), this names a matrix that is as many leading rows of the head as are asked
// for.
inline constexpr const char* kDraftHead = "draft_head";

// Adds that matrix. With `quantize`, it and the MTP layer's matrices become NVFP4 if they have 16
// bits.
std::unique_ptr<Checkpoint> with_draft_weights(std::unique_ptr<Checkpoint> stored, bool quantize);

}  // namespace nybble
