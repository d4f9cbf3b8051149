// Finds the tool calls in a text, and gives back the rest as content.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "text/reply/call_format.h"
#include "text/reply/markdown_code.h"

namespace nybble {

// A call inside Markdown code is an example, and so content. Code that is never closed hides no
// call, so one that starts in open code is held back until the code closes or the text ends.
class CallFinder {
 public:
  // Where calls count.
  enum class Scope : uint8_t {
    anywhere,
    start,  // before any content
    end,    // after all content
  };

  // `format` and `tools` outlive this.
  CallFinder(const CallFormat& format, const ToolSet& tools, Scope scope);

  void push(std::string_view text, ReplyPieces& out);
  // `cut`: the model did not choose to end here, so calls that are held back are content.
  void finish(bool cut, ReplyPieces& out);

 private:
  struct Call {
    size_t content_end = 0;  // of the content before it
    size_t begin = 0;
    size_t end = 0;
    bool held = false;
    ReplyPieces pieces;
  };

  void read(Lookahead text, ReplyPieces& out);
  void read_byte(ReplyPieces& out);
  void pass_content();
  bool read_call(Lookahead text, ReplyPieces& out);
  bool is_credible(bool sound) const;
  void read_markdown(char byte);
  void release(bool ended, ReplyPieces& out);
  void write_content(size_t end, ReplyPieces& out);
  void write_call(Call& call, ReplyPieces& out);

  const CallFormat& format_;
  const ToolSet& tools_;
  Scope scope_;

  std::string text_;
  size_t position_ = 0;  // of the next byte to read, or of the call being read
  size_t written_ = 0;
  size_t content_end_ = 0;  // after the last byte of content that is no blank
  size_t retry_size_ = 0;   // the size of text for which the parser waits
  size_t reread_ = 0;       // bytes that parsers looked at, and left to be read again
  bool leading_ = true;
  bool after_call_ = false;

  MarkdownCode markdown_;
  std::unique_ptr<CallParser> parser_;
  Call call_;
  std::deque<Call> held_;
};

}  // namespace nybble
