// Finds tool calls in an answer. What turns out to be no call is given back as content.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/reply/pieces.h"
#include "text/reply/scanning.h"
#include "text/reply/tool_set.h"

namespace nybble {

inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr size_t kLongestToolName = 256;  // or parameter name, in a tag

class CallParser {
 public:
  virtual ~CallParser() = default;

  virtual void push(char byte) = 0;
  // `cut`: the model did not choose to end here.
  void finish(bool cut) {
    release(cut);
    if (!after_call_) add_piece(out_, ReplyPiece::Kind::content, blanks_);
  }

 protected:
  explicit CallParser(ReplyPieces& out) : out_(out) {}

  // Writes whatever is still held back.
  virtual void release(bool cut) = 0;

  // Blanks are dropped before a call, and after one that ends the reply.
  void write_content(std::string_view text) {
    for (const char byte : text) {
      blanks_ += byte;
      if (is_blank(byte)) continue;
      add_piece(out_, ReplyPiece::Kind::content, std::exchange(blanks_, {}));
      after_call_ = false;
    }
  }
  void begin_call(std::string_view name) {
    blanks_.clear();
    after_call_ = true;
    add_piece(out_, ReplyPiece::Kind::call, name);
  }
  void write_arguments(std::string_view json) {
    add_piece(out_, ReplyPiece::Kind::arguments, json);
  }
  void end_call() { add_piece(out_, ReplyPiece::Kind::call_end); }

 private:
  ReplyPieces& out_;
  std::string blanks_;
  bool after_call_ = false;
};

// One that moves through states, of which State::content is plain text.
template <class State>
class MarkupParser : public CallParser {
 protected:
  MarkupParser(ToolSet tools, State first, ReplyPieces& out)
      : CallParser(out), tools_(std::move(tools)), state_(first) {}

  void enter(State state) {
    state_ = state;
    held_.clear();
  }

  void give_up() {
    write_content(held_);
    enter(State::content);
  }

  ToolSet tools_;
  TagFinder finder_;
  State state_;
  std::string held_;  // what is given back if the markup proves to be text
};

// Each parser adds to `out`, which must outlive it.
std::unique_ptr<CallParser> qwen_xml_parser(const ToolSet& tools, ReplyPieces& out);
std::unique_ptr<CallParser> hermes_parser(const ToolSet& tools, ReplyPieces& out);
std::unique_ptr<CallParser> llama_json_parser(const ToolSet& tools, ReplyPieces& out);

}  // namespace nybble
