// Separates a model's reasoning, answer and tool calls as its text arrives.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "text/reply/call_format.h"
#include "text/utf8.h"

namespace nybble {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

enum class Reasoning : uint8_t {
  none,      // all of the reply is the answer
  possible,  // if the reply starts with the opening tag
  begun,     // the prompt has opened it
};

struct ReplyFormat {
  Reasoning reasoning = Reasoning::none;
  const CallFormat* calls = nullptr;  // null leaves them in the content
  ToolSet tools;
};

// Every decision is made a byte at a time, so the result cannot depend on how the text is split.
// Pieces never split a character.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);
  ReplyParser(const ReplyParser&) = delete;
  ReplyParser& operator=(const ReplyParser&) = delete;

  ReplyPieces push(std::string_view text);
  // `cut`: a limit or a stop string ended the reply, so an open call stays unfinished.
  ReplyPieces finish(bool cut);

 private:
  enum class Phase : uint8_t { start, reasoning, after_reasoning, answer };

  void read(std::string_view text);
  void read_start(char byte);
  void leave_start();
  void read_reasoning(char byte);
  void read_answer(char byte);
  void think(std::string_view text);
  void write_reasoning(std::string_view text);
  void dismiss_draft();

  ReplyFormat format_;
  Phase phase_;
  Utf8Stream characters_;
  ReplyPieces out_;
  std::unique_ptr<CallParser> calls_;

  std::string start_;
  TagFinder finder_;
  bool has_reasoned_ = false;
  size_t newlines_ = 0;  // held back, in case the reasoning ends here

  // Calls inside the reasoning count only if the model says nothing after them.
  std::string draft_text_;
  ReplyPieces draft_pieces_;
  std::unique_ptr<CallParser> draft_;
};

}  // namespace nybble
