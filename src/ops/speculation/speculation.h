// The bookkeeping of speculative decoding.
//
// A sequence's rows in a step are its last token and then its drafts. Every row is sampled as
// usual, and a draft is accepted while it equals the sample before it.
#pragma once

#include "ops/batch.h"
#include "ops/sampling/sampling.h"

namespace nybble {

struct DecodingSpan {
  uint64_t seed;  // the token at position p is sampled with mix_bits(seed, p)
  int32_t first_token;
  int32_t query_len;     // from 1 to kMaxDrafts + 1
  int32_t table_offset;  // as in SequenceSpan
  int32_t room;          // positions that its page table covers; at least 1
};

struct AcceptResult {
  int32_t accepted;  // of this step's drafts
  int32_t drafted;   // for the next step
  Token drafts[kMaxDrafts];
};

// The inputs of the drafter's passes, which have one row for each sequence.
struct DraftRows {
  Token* tokens;
  int32_t* positions;
  int32_t* slot_mapping;
  SequenceSpan* spans;
  int32_t* input_rows;   // where the pass before left each sequence's hidden state
  int32_t* output_rows;  // where this one does
  SampleSettings* settings;
};

// next_tokens[gather[i]] = results[i].token, or 0 in the place of -1. Then, for each sequence, with
// `last` as the row of its last accepted token:
//   its verdict is {last - first_token, 0}, and keeps its drafts
//   drafts.output_rows = last;  drafts.positions = positions[last]
//   drafts.settings = settings[last], with no mask or report, and the seed of that position + 2
// If there are sequences, every row has logits, in order.
struct AcceptArgs {
  static constexpr std::string_view kOp = "accept_drafts";
  const DecodingSpan* sequences;  // [count]
  int count;
  const Token* tokens;       // [rows]
  const int32_t* positions;  // [rows]
  int logit_rows;
  const int32_t* gather;           // [logit_rows]; no row twice
  const SampleSettings* settings;  // [logit_rows]
  const SampleResult* results;     // [logit_rows]
  Token* next_tokens;              // [rows]
  AcceptResult* accept_results;    // [count]
  DraftRows drafts;                // [count]
};

// Appends results[s].token, or 0 in the place of -1, to each verdict's drafts, and sets `drafts` up
// for a pass over that token at the next position p: its row is s, its seed that of p + 2, and
// input_rows takes the old output_rows. Where p is not below `room`, the row writes to spare_slot
// and attends as if at room - 1. A span's state_index is 0.
struct AdvanceArgs {
  static constexpr std::string_view kOp = "advance_drafts";
  const DecodingSpan* sequences;  // [count]
  int count;
  const int32_t* pages;
  int32_t spare_slot;
  const SampleResult* results;   // [count]
  AcceptResult* accept_results;  // [count]; each has fewer than kMaxDrafts
  DraftRows drafts;              // [count]
};

// The input of an MTP layer. With norm(w, x) as in NormArgs, and h = hidden[gather ? gather[r] :
// r], out[r] = [norm(token_weight, embedded[r]) | norm(hidden_weight, norm(final_weight, h))].
struct DraftInputArgs {
  static constexpr std::string_view kOp = "draft_input";
  const float* embedded;  // [num_tokens, width]
  const float* hidden;
  const int32_t* gather;  // [rows] or null
  int stride;             // of embedded and of hidden
  const float* token_weight;
  const float* final_weight;
  const float* hidden_weight;
  float epsilon;
  int num_tokens;
  int width;
  Bf16* out;  // [num_tokens, 2 * width]
  int out_stride;
};

using AcceptProblem = WidthProblem<AcceptArgs>;
using AdvanceProblem = WidthProblem<AdvanceArgs>;
using DraftInputProblem = WidthProblem<DraftInputArgs>;

namespace reference {

std::vector<double> draft_input(const DraftInputArgs& args);
// These two only move integers, and write their outputs as a kernel does.
void accept_drafts(const AcceptArgs& args);
void advance_drafts(const AdvanceArgs& args);

}  // namespace reference
}  // namespace nybble
