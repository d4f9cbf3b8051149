#include "engine/step_inputs.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "plan/memory.h"

namespace nybble {
namespace {

// Copies `items` to `offset`, which is at or past the end of `image`.
template <class T>
void write_at(size_t offset, const std::vector<T>& items, std::vector<std::byte>& image) {
  image.resize(offset + items.size() * sizeof(T));
  if (!items.empty()) std::memcpy(&image[offset], items.data(), items.size() * sizeof(T));
}

template <class T>
const T* append(const std::vector<T>& items, const std::byte* device,
                std::vector<std::byte>& image) {
  const size_t offset = round_up(image.size(), kBufferAlignment);
  write_at(offset, items, image);
  return reinterpret_cast<const T*>(device + offset);
}

Batch batch_of(const std::vector<SequenceSpan>& sequences, int first_row) {
  Batch batch{.count = static_cast<int>(sequences.size()), .first_row = first_row};
  for (const SequenceSpan& sequence : sequences) {
    batch.rows += sequence.rows;
    batch.longest = std::max(batch.longest, sequence.rows);
  }
  return batch;
}

}  // namespace

void StepInputs::clear() {
  tokens_.clear();
  positions_.clear();
  cache_slots_.clear();
  decodes_.clear();
  prefills_.clear();
  pages_.clear();
  gather_.clear();
  settings_.clear();
  edits_.clear();
  masks_ = 0;
}

void StepInputs::add_sequence(std::span<const Token> tokens, int past, int state_slot,
                              std::span<const int32_t> pages) {
  const int count = static_cast<int>(tokens.size());
  if (count == 1 && !prefills_.empty()) throw std::logic_error("a decode row follows a prefill");
  last_first_row_ = rows();
  (count == 1 ? decodes_ : prefills_)
      .push_back({last_first_row_, count, past, state_slot, static_cast<int32_t>(pages_.size())});
  pages_.insert(pages_.end(), pages.begin(), pages.begin() + ceil_div(past + count, kPageTokens));
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  for (int position = past; position < past + count; ++position) {
    positions_.push_back(position);
    cache_slots_.push_back(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
  }
}

void StepInputs::add_logit_row(int row, const SampleSettings& settings,
                               std::span<const LogitEdit> edits) {
  gather_.push_back(last_first_row_ + row);
  settings_.push_back(settings);
  settings_.back().first_edit = static_cast<int32_t>(edits_.size());
  settings_.back().edit_count = static_cast<int32_t>(edits.size());
  edits_.insert(edits_.end(), edits.begin(), edits.end());
}

DeviceStep StepInputs::pack(const std::byte* device, std::vector<std::byte>& image) {
  // Page tables and edits both vary in length, yet a graph needs a fixed pointer to each. So they
  // share one: the edits come first, and the tables are reached through a larger first_page.
  const auto edit_words = static_cast<int32_t>(edits_.size() * sizeof(LogitEdit) / sizeof(int32_t));
  const auto append_spans = [&](std::vector<SequenceSpan>& spans) {
    for (SequenceSpan& span : spans) span.first_page += edit_words;
    const SequenceSpan* where = append(spans, device, image);
    for (SequenceSpan& span : spans) span.first_page -= edit_words;
    return where;
  };

  image.clear();
  DeviceStep result{.logit_rows = logit_rows()};
  Step& step = result.step;
  step.rows = rows();
  step.tokens = append(tokens_, device, image);
  step.positions = append(positions_, device, image);
  step.cache_slots = append(cache_slots_, device, image);
  step.decodes = batch_of(decodes_, 0);
  step.decodes.sequences = append_spans(decodes_);
  step.prefills = batch_of(prefills_, step.decodes.rows);
  step.prefills.sequences = append_spans(prefills_);
  result.gather = append(gather_, device, image);
  result.settings = append(settings_, device, image);
  result.edits = append(edits_, device, image);
  write_at(image.size(), pages_, image);
  step.decodes.pages = step.prefills.pages = reinterpret_cast<const int32_t*>(result.edits);
  return result;
}

}  // namespace nybble
