// One request on its way through the engine: what it adds to a step, and what it makes of the
// results.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "cache/sequence.h"
#include "engine/output_text.h"
#include "engine/request.h"
#include "engine/request_context.h"
#include "engine/sampling/constraint.h"
#include "engine/sampling/logit_edits.h"
#include "engine/speculation/drafts.h"
#include "engine/worker/step_inputs.h"

namespace nybble {

class RequestState {
 public:
  // `request` has been validated, and `context` outlives this.
  RequestState(uint64_t id, Request request, const RequestContext& context);

  Sequence& sequence() { return sequence_; }

  // Adds the next `rows` uncomputed tokens.
  void add_to(StepInputs& inputs, int rows);
  // In the place of that, if is_decoding(): adds its last token and that many of its drafts.
  void add_decoding(StepInputs& inputs, int drafts);
  // Writes the masks that those rows named, if any, into the step's [masks, words].
  void fill_mask(std::span<uint32_t> masks, size_t words);
  // Takes the results of those rows from the front of `results`. There is an update once the prompt
  // is through, and for each step after that. `accepted` counts drafts.
  std::optional<RequestOutput> accept(int rows, int accepted,
                                      std::span<const SampleResult>& results);

  bool is_decoding() const { return uncomputed() == 1 && max_tokens_ > 0; }
  int tokens_left() const { return max_tokens_ - output_count(); }
  Drafts& drafts() { return drafts_; }
  const std::optional<FixedDrafts>& fixed_drafts() const { return fixed_drafts_; }
  // The leading drafts that one step can verify.
  int usable_drafts() const;

 private:
  int uncomputed() const { return sequence_.size() - sequence_.computed; }
  int output_count() const { return static_cast<int>(sequence_.tokens.size()) - prompt_size_; }
  SampleSettings settings_at(size_t position, StepInputs& inputs);
  RequestOutput failure(int position);
  void ban_ending_tokens(bool banned);
  void accept_token(const SampleResult& result, RequestOutput& update);
  void write_text(bool may_stop, RequestOutput& update);
  std::string_view bytes_of(Token token) const;

  const Tokenizer* tokenizer_;
  int prompt_size_;
  int max_tokens_;
  LogitEdits edits_;
  Constraint constraint_;
  SamplingParams params_;
  std::optional<Thinking> thinking_;
  ReasoningSplitter splitter_;
  OutputText text_;  // of the answer
  Sequence sequence_;
  SampleSettings settings_;
  std::unordered_set<Token> end_tokens_;
  std::unordered_set<Token> stop_tokens_;
  int scored_ = 0;         // prompt rows whose next token has been scored; a preemption keeps it
  int rows_to_score_ = 0;  // in the step that is running
  int mask_ = -1;          // likewise: the first
  int tried_ = 0;          // likewise: drafts
  Drafts drafts_;
  std::optional<FixedDrafts> fixed_drafts_;
  std::vector<TokenLogprobs> prompt_logprobs_;
};

}  // namespace nybble
