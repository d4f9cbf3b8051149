// Reads one tool call, from a place in the text where one may start.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "text/reply/pieces.h"
#include "text/reply/scanning.h"
#include "text/reply/tool_set.h"

namespace nybble {

inline constexpr std::string_view kCallOpen = "<tool_call>";
inline constexpr std::string_view kCallClose = "</tool_call>";
inline constexpr std::string_view kPythonTag = "<|python_tag|>";
inline constexpr size_t kLongestToolName = 256;  // or parameter name, in a tag

struct CallStart {
  const ToolSet& tools;  // outlives the parser
  size_t position;
  bool leading;  // only blanks lie between it and the start of the text, or the call before
  bool hasty;    // take the first likely end, rather than read on to rule out a later one
};

class CallParser {
 public:
  enum class Result : uint8_t {
    waiting,  // for more text
    no_call,  // and nothing has been added to `out`
    ended,    // with the text, if that cut the call off
  };

  virtual ~CallParser() = default;

  // Reads on. `text` is the whole text so far.
  virtual Result read(Lookahead& text, ReplyPieces& out) = 0;

  // What lies before it has been read for good. After no_call, that is markup to drop.
  size_t position() const { return position_; }
  // Its closing tags leave no doubt about where it ended.
  bool sound() const { return sound_; }
  // The bytes that it looked at in vain for a better end.
  size_t reread() const { return reread_; }

 protected:
  explicit CallParser(const CallStart& start) : start_(start), position_(start.position) {}

  CallStart start_;
  size_t position_;
  bool sound_ = true;
  size_t reread_ = 0;
};

std::unique_ptr<CallParser> qwen_xml_parser(const CallStart& start);
std::unique_ptr<CallParser> hermes_parser(const CallStart& start);
std::unique_ptr<CallParser> llama_json_parser(const CallStart& start);

}  // namespace nybble
