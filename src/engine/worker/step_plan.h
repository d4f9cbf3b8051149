// All that the host tells a worker about one step. It has no pointers to a device, so every
// worker of a model can get the same one.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "cache/cache_storage.h"
#include "media/image.h"
#include "ops/step/step.h"

namespace nybble {

// What a slot's PenaltyTables start from.
struct PenaltyTable {
  int slot = 0;
  std::vector<std::pair<Token, uint32_t>> words;  // the others are 0
  std::vector<float> biases;
};

// What the device drafts at the end of a step, for the next one.
struct Drafting {
  int num_spans = 0;  // the leading ones
  int num_drafts = 0;
  bool whole_vocabulary = false;
};

// Some of an image's embeddings, which take the place of that many of the step's tokens.
struct StepImage {
  std::shared_ptr<const ImageView> view;  // if it must be encoded first
  std::vector<int32_t> blocks;            // of the encoder cache, for the whole image
  int first_row = 0;
  int num_rows = 0;
  int first_token = 0;
};

// The parts run in the order of the fields.
struct StepPlan {
  std::vector<StepImage> images;
  std::vector<SequenceSpan> whole_images;  // as Step::images, without their table_offset
  std::vector<StepSpan> commits;           // with no tokens
  std::vector<CacheCopy> copies;
  std::vector<PenaltyTable> penalties;
  std::vector<SlotSettings> settings;  // as PrepareArgs::new_settings
  std::vector<int32_t> data;           // as PrepareArgs::data
  std::vector<StepSpan> spans;
  // As in ScheduledSpan, for the last span, which is then the only chunk.
  int snapshot_slot = -1;
  int snapshot_tokens = 0;
  Drafting drafting;

  // Whether the decoding spans go through the replay buffer, as they must if any has drafts.
  bool verifies = false;
  int num_decodes = 0;
  int num_tokens = 0;
  int num_logits = 0;
  int num_masks = 0;

  // Appends to `data`, and returns where.
  int32_t append(std::span<const int32_t> values) {
    data.insert(data.end(), values.begin(), values.end());
    return static_cast<int32_t>(data.size() - values.size());
  }

  // Gives the span its place in the step's arrays. The decoding spans come first.
  StepSpan& add(StepSpan span, bool decodes, bool masked = false) {
    if (decodes) ++num_decodes;
    span.first_token = std::exchange(num_tokens, num_tokens + span.query_len);
    span.first_logit = std::exchange(num_logits, num_logits + span.num_scored + span.num_sampled);
    if (masked) span.first_mask = std::exchange(num_masks, num_masks + span.num_sampled);
    return spans.emplace_back(span);
  }
};

}  // namespace nybble
