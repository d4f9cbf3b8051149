// A request's penalties, biases and banned tokens as one LogitEdit per token, kept up to date as
// the output grows.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "ops/sampling/sampling.h"

namespace nybble {

class LogitEdits {
 public:
  LogitEdits(const SamplingParams& params, std::span<const Token> prompt);

  void add_output(Token token);
  void set_banned(Token token, bool banned);

  std::span<const LogitEdit> edits() const { return edits_; }
  // What they would be if the output went on with `drafts`.
  std::vector<LogitEdit> edits_after(std::span<const Token> drafts) const;

 private:
  struct Causes {
    size_t index;  // in edits_
    float bias = 0;
    int output_count = 0;
    bool in_prompt = false;
    bool banned = false;
  };
  Causes& causes_of(Token token);
  bool has_penalties() const { return presence_ != 0 || frequency_ != 0 || repetition_ != 1; }
  LogitEdit edit_for(Token token, const Causes& causes) const;
  void refresh(const Causes& causes);

  float presence_;
  float frequency_;
  float repetition_;
  std::unordered_map<Token, Causes> causes_;
  std::vector<LogitEdit> edits_;
};

}  // namespace nybble
