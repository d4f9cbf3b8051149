#include "engine/worker/step_buffers.h"

#include <algorithm>

#include "graph/step.h"

namespace nybble {

StepBuffers::StepBuffers(Arena& arena, const Limits& limits, int vocab_size, int num_groups,
                         bool has_mrope)
    : vocab(vocab_size) {
  const auto take = [&]<class T>(T*& buffer, size_t count) {
    buffer = arena.take<T>(region::kStepBuffers, count);
  };
  const size_t seqs = limits.max_num_seqs;
  const size_t tokens = limits.max_num_batched_tokens;

  slots.count = limits.max_num_seqs + limits.spare_slots + 1;
  slots.padding_state = limits.allocated_slots - 1;
  slots.num_groups = num_groups;
  slots.max_blocks = ceil_div(limits.max_model_len, kKvBlockTokens);
  slots.penalties.stride = round_up(vocab, 4);
  slots.penalties.bias_stride = std::min(vocab + 1, kMaxBiases);
  const size_t num_slots = slots.count;
  const size_t table_entries = size_t{1} * num_groups * slots.max_blocks;
  take(slots.settings, num_slots);
  take(slots.states, num_slots);
  take(slots.block_tables, num_slots * table_entries);
  take(slots.penalties.drafts, num_slots * kMaxDrafts);
  take(slots.penalties.words, (num_slots - 1) * slots.penalties.stride);
  take(slots.penalties.biases, (num_slots - 1) * slots.penalties.bias_stride);

  step.stride = round_up(limits.max_num_batched_tokens, kBufferAlignment / sizeof(int32_t));
  take(step.tokens, tokens);
  take(step.next_tokens, tokens);
  take(step.positions, tokens);
  take(step.slot_mappings, size_t{1} * num_groups * step.stride);
  take(step.decodes, limits.max_spans());
  take(step.prefills, seqs);
  take(step.verified, seqs);
  take(step.logit_tokens, tokens);
  take(step.settings, tokens);
  take(step.hidden_tokens, limits.drafting_sequences());
  const size_t rotary_tokens = has_mrope && limits.max_image_tokens > 0 ? tokens : 0;
  if (rotary_tokens > 0) take(step.rotary_positions, rotary_tokens);

  // Each sequence may be committed, and replaced by a new one with full tables.
  plan_bytes = seqs * (2 * sizeof(StepSpan) + sizeof(SlotSettings)) +
               (tokens + seqs * (1 + table_entries)) * sizeof(int32_t) + 2 * sizeof(SequenceSpan) +
               rotary_tokens * sizeof(RotaryPosition) + 6 * kBufferAlignment;
  if (limits.max_image_tokens > 0) plan_bytes += tokens / 2 * sizeof(SequenceSpan);
  take(plan, plan_bytes);
  results_bytes = seqs * sizeof(AcceptResult) + kBufferAlignment + tokens * sizeof(SampleResult);
  take(results, results_bytes);
  take(draft_samples, limits.drafting_sequences());
  take(masks, (seqs + limits.max_verified_tokens) * mask_words(vocab));
  take(logits, size_t{1} * limits.token_limit(TokenScope::logits) * logits_stride(vocab));
}

}  // namespace nybble
