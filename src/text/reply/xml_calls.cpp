// Qwen's calls, whose values are bare text:
//
//   <tool_call>
//   <function=NAME>
//   <parameter=KEY>
//   VALUE
//   </parameter>
//   </function>
//   </tool_call>
//
// <tool_call> may be missing if the tool is known, and any closing tag may be missing, repeated or
// misspelt.
#include <optional>
#include <utility>
#include <vector>

#include "text/reply/call_parser.h"
#include "text/reply/literals.h"
#include "text/reply/xml_values.h"

namespace nybble {
namespace {

using Kind = ReplyPiece::Kind;
using Next = Sequel::Next;
using Fit = ValueScanner::Fit;

constexpr size_t kBytesThatDecideAType = 32;

class XmlParser final : public CallParser {
 public:
  explicit XmlParser(const CallStart& start)
      : CallParser(start), call_{.tools = start.tools, .hasty = start.hasty} {}

  Result read(Lookahead& text, ReplyPieces& out) override {
    if (call_.name.empty() && !read_name(text, out)) {
      return text.starved() ? Result::waiting : Result::no_call;
    }
    while (!ended_) {
      if (scanner_) {
        read_value(*scanner_, text, out);
      } else {
        read_sequel(text, out);
      }
      if (text.starved()) return Result::waiting;
    }
    return Result::ended;
  }

 private:
  bool read_name(Lookahead& text, ReplyPieces& out) {
    const auto tag = call_head(text, position_, call_.tools);
    if (!tag || text.starved()) return false;
    call_.name = tag->name;
    call_.keys = call_.tools.parameters(call_.name);
    call_.exact = call_.tools.is_enforced(call_.name) &&
                  text.between(position_, tag->end).starts_with("<tool_call>\n<function=");
    position_ = tag->end;
    add_piece(out, Kind::call, call_.name);
    add_piece(out, Kind::arguments, "{");
    return true;
  }

  // What follows the name or a value.
  void read_sequel(Lookahead& text, ReplyPieces& out) {
    const Sequel sequel = sequel_of(text, position_, call_, false);
    const bool closed = sequel.closes_function || sequel.closes_call;
    if (sequel.next == Next::key) {
      text.ends(sequel.key.end);  // The scanner needs the next byte.
      if (!text.starved()) begin_value(text, sequel.key);
      return;
    }
    const bool lost = sequel.next == Next::text && !closed && !call_.hasty;
    const size_t resumed = lost ? next_own_tag(text, sequel.next_at) : kNowhere;
    if (text.starved()) return;
    position_ = resumed != kNowhere ? resumed : sequel.closers_end;
    sound_ = sound_ && closed;
    if (resumed != kNowhere) return;
    write_undecided(out);
    ended_ = true;
    if (!closed && sequel.next == Next::end && text.cut()) return;
    add_piece(out, Kind::arguments, "}");
    add_piece(out, Kind::call_end);
  }

  // Text between the tags of one call belongs to no value, and is dropped.
  size_t next_own_tag(Lookahead& text, size_t from) {
    size_t at = from;
    for (; (at = text.find(at, '<')) < text.size(); ++at) {
      if (text.is(at, kCallOpen) || function_tag(text, at, {})) return kNowhere;
      const auto closer = closing_tag(text, at);
      if (closer ? closer->resembles_markup() : !!parameter_tag(text, at, {})) return at;
    }
    return kNowhere;
  }

  void begin_value(const Lookahead& text, const OpeningTag& key) {
    key_ = key.name;
    nameless_ = !key.whole && !key.known;
    call_.given.insert(key_);
    type_ = call_.tools.type_of(call_.name, key_);
    written_ = scanner_.emplace(text, key.end, call_, key_, type_.may_be_string()).begin();
    streaming_ = false;
  }

  void read_value(ValueScanner& scanner, Lookahead& text, ReplyPieces& out) {
    const std::optional<ValueScanner::End> end = scanner.scan(text);
    position_ = scanner.position();
    if (text.starved()) {
      const size_t settled = scanner.settled(text);
      const std::string_view start = text.between(scanner.begin(), settled);
      if (streaming_ || type_.is_string_from(start.substr(0, kBytesThatDecideAType))) {
        stream(text, settled, out);
      }
      return;
    }
    if (!end && text.cut()) {
      stream(text, text.size(), out);
      ended_ = true;
      return;
    }
    const size_t value_end = end ? end->value_end : scanner.end_before(text, text.size());
    end_value(text, scanner.begin(), value_end, out);
    sound_ = sound_ && end && end->own && end->fit >= Fit::ended;
    position_ = end ? end->tag : text.size();
    reread_ += scanner.position() - position_;
    scanner_.reset();
  }

  void stream(const Lookahead& text, size_t end, ReplyPieces& out) {
    if (nameless_) return;
    if (!std::exchange(streaming_, true)) write_argument(key_, "\"", out);
    if (end <= written_) return;
    add_piece(out, Kind::arguments, json_escaped(text.between(std::exchange(written_, end), end)));
  }

  void end_value(const Lookahead& text, size_t begin, size_t end, ReplyPieces& out) {
    if (nameless_) return;
    const Argument& argument =
        arguments_.emplace_back(Argument{key_, type_.readings(text.between(begin, end))});
    if (streaming_) {
      stream(text, end, out);
      add_piece(out, Kind::arguments, "\"");
    } else if (argument.readings.size() == 1) {
      write_argument(key_, argument.readings.front(), out);
    }
  }

  // The other arguments may tell which reading of a value is meant, so these come last.
  void write_undecided(ReplyPieces& out) {
    const std::vector<size_t> choices = call_.tools.choose_readings(call_.name, arguments_);
    for (size_t index = 0; index < arguments_.size(); ++index) {
      const auto& [key, readings] = arguments_[index];
      if (readings.size() > 1) write_argument(key, readings[choices[index]], out);
    }
  }

  void write_argument(std::string_view key, std::string_view json, ReplyPieces& out) {
    add_piece(out, Kind::arguments, std::exchange(first_key_, false) ? "\"" : ", \"");
    add_piece(out, Kind::arguments, json_escaped(key) + "\": " + std::string(json));
  }

  XmlCall call_;
  std::vector<Argument> arguments_;
  bool first_key_ = true;
  bool ended_ = false;

  // Of the value being read.
  std::optional<ValueScanner> scanner_;
  std::string key_;
  bool nameless_ = false;  // its opening tag is too broken to give a key, so it is dropped
  ValueType type_;
  bool streaming_ = false;  // its opening quote has been written
  size_t written_ = 0;
};

}  // namespace

std::unique_ptr<CallParser> qwen_xml_parser(const CallStart& start) {
  return std::make_unique<XmlParser>(start);
}

}  // namespace nybble
