#include "engine/worker/step_inputs.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "graph/arena.h"

namespace nybble {
namespace {

// Copies `items` to `offset`, which is at or past the end of `image`.
template <class T>
void write_at(size_t offset, const std::vector<T>& items, std::vector<std::byte>& image) {
  image.resize(offset + items.size() * sizeof(T));
  if (!items.empty()) std::memcpy(&image[offset], items.data(), items.size() * sizeof(T));
}

template <class T>
T* append(const std::vector<T>& items, std::byte* device, std::vector<std::byte>& image) {
  const size_t offset = round_up(image.size(), kBufferAlignment);
  write_at(offset, items, image);
  return reinterpret_cast<T*>(device + offset);
}

Batch batch_of(const std::vector<SequenceSpan>& sequences, int first_row) {
  Batch batch{.count = static_cast<int>(sequences.size()), .first_token = first_row};
  for (const SequenceSpan& sequence : sequences) {
    batch.num_tokens += sequence.query_len;
    batch.max_query_len = std::max(batch.max_query_len, sequence.query_len);
  }
  return batch;
}

}  // namespace

void StepInputs::clear() {
  drafting = {};
  decoding_.clear();
  verified_.clear();
  next_tokens_.clear();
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

void StepInputs::add_sequence(std::span<const Token> tokens, int context_len, int state_index,
                              std::span<const int32_t> pages, Token next) {
  const int count = static_cast<int>(tokens.size());
  if (count == 1 && !prefills_.empty()) throw std::logic_error("a decode row follows a prefill");
  last_first_row_ = rows();
  (count == 1 ? decodes_ : prefills_)
      .push_back(
          {last_first_row_, count, context_len, state_index, static_cast<int32_t>(pages_.size())});
  pages_.insert(pages_.end(), pages.begin(),
                pages.begin() + ceil_div(context_len + count, kKvBlockTokens));
  add_rows(tokens, context_len, pages, next);
}

void StepInputs::add_decoding(std::span<const Token> tokens, int context_len, int state_index,
                              std::span<const int32_t> pages, uint64_t seed) {
  const int count = static_cast<int>(tokens.size());
  const auto table_offset = static_cast<int32_t>(pages_.size());
  last_first_row_ = rows();
  decoding_.push_back({seed, last_first_row_, count, table_offset,
                       static_cast<int32_t>(pages.size() * kKvBlockTokens)});
  for (int row = 0; row < count; ++row) {
    decodes_.push_back({last_first_row_ + row, 1, context_len + row, state_index, table_offset});
  }
  pages_.insert(pages_.end(), pages.begin(), pages.end());
  add_rows(tokens, context_len, pages, 0);
}

void StepInputs::verify(std::span<const VerifiedSpan> sequences) {
  verified_.assign(sequences.begin(), sequences.end());
}

// With room for one position, the drafter's rows read that of the first sequence and write none.
void StepInputs::pad_spans(int count) {
  decoding_.resize(count, {.query_len = 1, .room = 1});
  if (verifies()) verified_.resize(count);
}

void StepInputs::add_rows(std::span<const Token> tokens, int context_len,
                          std::span<const int32_t> pages, Token next) {
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  next_tokens_.insert(next_tokens_.end(), tokens.begin() + 1, tokens.end());
  next_tokens_.push_back(next);
  for (int position = context_len; position < context_len + std::ssize(tokens); ++position) {
    positions_.push_back(position);
    cache_slots_.push_back(pages[position / kKvBlockTokens] * kKvBlockTokens +
                           position % kKvBlockTokens);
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

DeviceStep StepInputs::pack(std::byte* device, const StepLayout& layout,
                            std::vector<std::byte>& image) {
  // Page tables and edits both vary in length, yet a graph needs a fixed pointer to each. So they
  // share one: the edits come first, and the tables are reached through a larger table_offset.
  const auto edit_words = static_cast<int32_t>(edits_.size() * sizeof(LogitEdit) / sizeof(int32_t));
  const auto append_spans = [&](auto& spans) {
    for (auto& span : spans) span.table_offset += edit_words;
    const auto* where = append(spans, device, image);
    for (auto& span : spans) span.table_offset -= edit_words;
    return where;
  };

  image.clear();
  DeviceStep result{.logit_rows = logit_rows()};
  Step& step = result.step;
  step.num_tokens = rows();
  if (layout.speculates) {
    result.decoding = append_spans(decoding_);
    result.decoding_count = decoding_count();
    result.next_tokens = append(next_tokens_, device, image);
    step.verified = append(verified_, device, image);
    step.verified_count = static_cast<int>(verified_.size());
  }
  step.tokens = append(tokens_, device, image);
  step.positions = append(positions_, device, image);
  step.groups[0].slot_mapping = append(cache_slots_, device, image);
  step.decodes = batch_of(decodes_, 0);
  step.decodes.sequences = append_spans(decodes_);
  step.prefills = batch_of(prefills_, step.decodes.num_tokens);
  step.prefills.sequences = append_spans(prefills_);
  result.gather = append(gather_, device, image);
  result.settings = append(settings_, device, image);
  image.resize(std::max(image.size(), layout.tables));
  result.edits = append(edits_, device, image);
  write_at(image.size(), pages_, image);
  step.groups[0].block_tables = reinterpret_cast<const int32_t*>(result.edits);
  return result;
}

}  // namespace nybble
