#include "kernels/selftest/batches.h"

#include <algorithm>

#include "base/error.h"

namespace nybble::conformance {

int BatchSpec::longest() const {
  int most = 0;
  for (const Sequence& sequence : sequences) most = std::max(most, sequence.rows);
  return most;
}

BatchSpec decode_batch(int count, int past_limit, int first_row) {
  BatchSpec spec{format_text("decode{}", count), {}, first_row};
  for (int i = 0; i < count; ++i)
    spec.sequences.push_back({1, i < 3 ? i : 37 * i * i % past_limit});
  return spec;
}

StagedBatch::StagedBatch(const BatchSpec& spec, Trial& trial, Random& random)
    : pages(1),
      slots(static_cast<int>(spec.sequences.size()) + 1),
      batch_{.count = slots - 1, .first_row = spec.first_row, .longest = spec.longest()} {
  for (const auto& [rows, context_len] : spec.sequences)
    pages += ceil_div(context_len + rows, kKvBlockTokens);
  const std::vector<int32_t> page_order = random.permutation(pages);
  const std::vector<int32_t> slot_order = random.permutation(slots);

  // The entry after each table names the spare page, which holds only poison.
  auto next_page = page_order.begin();
  for (const auto& [rows, context_len] : spec.sequences) {
    spans.push_back({end_row(), rows, context_len, slot_order[spans.size()],
                     static_cast<int>(page_tables.size())});
    for (int token = 0; token < context_len + rows; token += kKvBlockTokens) {
      page_tables.push_back(*next_page++);
    }
    page_tables.push_back(page_order.back());
    batch_.rows += rows;
    trial.size.context = std::max(trial.size.context, context_len + rows);
  }
  trial.size.rows = end_row();
  trial.size.sequences = batch_.count;
  span_buffer_ = &trial.add_array("sequences", spans);
  page_buffer_ = &trial.add_array("pages", page_tables);
}

Batch StagedBatch::at(const Addresses& addresses) const {
  Batch batch = batch_;
  batch.sequences = addresses(*span_buffer_);
  batch.pages = addresses(*page_buffer_);
  return batch;
}

}  // namespace nybble::conformance
