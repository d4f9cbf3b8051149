// One request on its way through the engine: what it adds to a step, and what it makes of the
// results.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

#include "engine/logit_edits.h"
#include "engine/output_text.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "engine/step_inputs.h"
#include "text/tokenizer.h"

namespace nybble {

// What all requests share.
struct GenerationContext {
  const Tokenizer* tokenizer = nullptr;  // may be null
  std::vector<Token> end_tokens;
  int vocab = 0;
  int max_model_len = 0;
  uint64_t seed = 0;  // for requests that have none
};

class Generation {
 public:
  // `request` has been validated.
  Generation(uint64_t id, Request request, const GenerationContext& context);

  Sequence& sequence() { return sequence_; }

  // Adds the next `rows` uncomputed tokens.
  void add_to(StepInputs& inputs, int rows);
  // Takes the results of those rows from the front of `results`. There is an update once the prompt
  // is through, and for each token after that.
  std::optional<Update> accept(int rows, std::span<const SampleResult>& results);

 private:
  int output_count() const { return static_cast<int>(sequence_.tokens.size()) - prompt_size_; }
  void ban_ending_tokens(bool banned);
  void accept_token(const SampleResult& result, Update& update);
  std::string_view bytes_of(Token token) const;

  const Tokenizer* tokenizer_;
  int prompt_size_;
  int max_tokens_;
  LogitEdits edits_;
  SamplingParams params_;
  OutputText text_;
  Sequence sequence_;
  SampleSettings settings_;
  std::unordered_set<Token> end_tokens_;
  std::unordered_set<Token> stop_tokens_;
  int scored_ = 0;         // prompt rows whose next token has been scored; a preemption keeps it
  int rows_to_score_ = 0;  // in the step that is running
  std::vector<TokenLogprobs> prompt_logprobs_;
};

}  // namespace nybble
