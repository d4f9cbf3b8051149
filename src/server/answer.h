// How a chat's answer is to be read, and its reader.
#pragma once

#include <span>
#include <string>

#include "engine/request.h"
#include "server/constraints.h"
#include "server/json.h"
#include "server/served_model.h"
#include "text/reply/reply_parser.h"

namespace nybble::server {

struct AnswerFormat {
  ReplyFormat reply;
  bool has_reasoning = false;
  bool include_reasoning = true;
  bool single_call = false;  // later ones are dropped
  bool named_call = false;   // tool_choice names the tool
  // Set when the engine writes special tokens only because the parser needs some of them.
  const Tokenizer* hides_special_tokens = nullptr;
};

// For a chat whose prompt has the text `prompt`. Also sets what the engine must know of the
// answer's parts in `request`.
AnswerFormat read_answer_format(const Field& body, const ServedModel& model,
                                std::string_view prompt, const ToolChoice& choice,
                                Request& request);

// Whether thinking_token_budget can be enforced.
bool can_limit_thinking(const ServedModel& model);

// Takes one choice's updates apart.
class AnswerReader {
 public:
  explicit AnswerReader(const AnswerFormat& format) : format_(format), parser_(format.reply) {}

  ReplyPieces read(const RequestOutput& update);

  int calls() const { return calls_; }
  // The answer has ended, and holds calls that the client should run.
  bool awaits_results() const { return awaits_results_; }

 private:
  std::string visible(std::string text, std::span<const Token> tokens) const;

  AnswerFormat format_;
  ReplyParser parser_;
  int calls_ = 0;
  bool dropping_calls_ = false;
  bool in_call_ = false;
  bool awaits_results_ = false;
};

}  // namespace nybble::server
