#include "kernels/selftest/batches.h"

#include <algorithm>

#include "base/error.h"

namespace nybble::conformance {
namespace {

std::vector<SequenceSpan> token_by_token(const std::vector<SequenceSpan>& sequences) {
  std::vector<SequenceSpan> spans;
  for (const SequenceSpan& each : sequences) {
    for (int i = 0; i < each.query_len; ++i) {
      spans.push_back({each.first_token + i, 1, each.context_len + i, each.state_index,
                       each.table_offset, each.query_len - 1 - i});
    }
  }
  return spans;
}

}  // namespace

int BatchSpec::longest() const {
  int limit = 0;
  for (const Sequence& sequence : sequences) limit = std::max(limit, sequence.query_len);
  return has_drafts ? 1 : limit;
}

BatchSpec decode_batch(int count, int context_limit, int first_token) {
  BatchSpec spec{format_text("decode{}", count), {}, first_token};
  for (int i = 0; i < count; ++i)
    spec.sequences.push_back({1, i < 3 ? i : 37 * i * i % context_limit});
  return spec;
}

StagedBatch::StagedBatch(const BatchSpec& spec, Trial& trial, Random& random,
                         const AttentionShape& shape)
    : kv_blocks(1),
      slots(static_cast<int>(spec.sequences.size()) + 1),
      batch_{.count = slots - 1,
             .first_token = spec.first_token,
             .max_query_len = spec.longest(),
             .has_drafts = spec.has_drafts} {
  for (const auto& [query_len, context_len] : spec.sequences)
    kv_blocks += ceil_div(context_len + query_len, kKvBlockTokens);
  const std::vector<int32_t> block_order = random.permutation(kv_blocks);
  const std::vector<int32_t> slot_order = random.permutation(slots);

  // The entry after each table names the spare KV block, which holds only poison.
  auto next_block = block_order.begin();
  for (const auto& [query_len, context_len] : spec.sequences) {
    spans.push_back({end_token(), query_len, context_len, slot_order[spans.size()],
                     static_cast<int>(block_tables.size())});
    for (int token = 0; token < context_len + query_len; token += kKvBlockTokens) {
      const bool stale = token + kKvBlockTokens <= shape.window_start(context_len);
      block_tables.push_back(stale ? block_order.back() : *next_block++);
    }
    block_tables.push_back(block_order.back());
    batch_.num_tokens += query_len;
    trial.size.context = std::max(trial.size.context, context_len + query_len);
  }
  trial.size.num_tokens = end_token();
  batch_.max_context = trial.size.context;
  const std::vector<SequenceSpan> launched = spec.has_drafts ? token_by_token(spans) : spans;
  trial.size.sequences = batch_.count = static_cast<int>(launched.size());
  span_buffer_ = &trial.add_array("sequences", launched);
  table_buffer_ = &trial.add_array("block_tables", block_tables);
}

Batch StagedBatch::at(const Addresses& addresses) const {
  Batch batch = batch_;
  batch.sequences = addresses(*span_buffer_);
  batch.block_tables = addresses(*table_buffer_);
  return batch;
}

}  // namespace nybble::conformance
