// accept_drafts and advance_drafts for one item each, which every back end spreads over its
// threads.
#pragma once

#include "ops/speculation/speculation.h"

namespace nybble {

NYBBLE_ANYWHERE Token token_or_zero(const SampleResult& result) {
  return result.token < 0 ? 0 : result.token;
}

NYBBLE_ANYWHERE void accept_item(const AcceptArgs& args, int index) {
  if (index < args.logit_rows) {
    args.next_tokens[args.gather[index]] = token_or_zero(args.results[index]);
  }
  if (index >= args.count) return;
  const DecodingSpan sequence = args.sequences[index];
  const int end = sequence.first_token + sequence.query_len;
  int last = sequence.first_token;
  while (last + 1 < end && args.results[last].token == args.tokens[last + 1]) ++last;
  args.accept_results[index].accepted = last - sequence.first_token;
  args.accept_results[index].drafted = 0;

  SampleSettings settings = args.settings[last];
  settings.seed = mix_bits(sequence.seed, args.positions[last] + 2);
  settings.top_count = -1;
  settings.mask = -1;
  args.drafts.settings[index] = settings;
  args.drafts.positions[index] = args.positions[last];
  args.drafts.output_rows[index] = last;
}

NYBBLE_ANYWHERE void advance_item(const AdvanceArgs& args, int index) {
  const DraftRows& drafts = args.drafts;
  const DecodingSpan sequence = args.sequences[index];
  const Token token = token_or_zero(args.results[index]);
  const int position = drafts.positions[index] + 1;
  const int context_len = position < sequence.room ? position : sequence.room - 1;
  const int slot =
      args.pages[sequence.table_offset + context_len / kKvBlockTokens] * kKvBlockTokens +
      context_len % kKvBlockTokens;
  AcceptResult& verdict = args.accept_results[index];
  verdict.drafts[verdict.drafted++] = token;
  drafts.tokens[index] = token;
  drafts.positions[index] = position;
  drafts.slot_mapping[index] = context_len == position ? slot : args.spare_slot;
  drafts.spans[index] = {index, 1, context_len, 0, sequence.table_offset};
  drafts.input_rows[index] = drafts.output_rows[index];
  drafts.output_rows[index] = index;
  drafts.settings[index].seed = mix_bits(sequence.seed, position + 2);
}

}  // namespace nybble
