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
// One blank at each end of a value belongs to the tags, as it does in the grammar.
// Models leave out tags now and then, so any one of them but <function= may be missing.
#include <cstdint>
#include <utility>
#include <vector>

#include "text/reply/call_parser.h"

namespace nybble {
namespace {

constexpr std::string_view kFunctionOpen = "<function=";
constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kTags[] = {kCallOpen, kCallClose, kFunctionOpen, kFunctionClose,
                                      kParameterOpen};
constexpr size_t kBytesThatDecideAType = 32;

std::string unclosed_value_end(std::string_view next_key) {
  return "\n" + std::string(kParameterOpen) + std::string(next_key) + ">";
}

enum class State : uint8_t {
  content,
  opened,       // after <tool_call>
  name,         // after <function=
  named,        // not a call until another of its tags follows
  key,          // after <parameter=
  value,        // after its key
  after_value,  // after a </parameter>, which may yet prove to be part of the value
  closed,       // after </function>
};

class XmlParser final : public MarkupParser<State> {
 public:
  XmlParser(ToolSet tools, ReplyPieces& out)
      : MarkupParser(std::move(tools), State::content, out) {}

  void push(char byte) override {
    if (state_ == State::name || state_ == State::key) return on_name(byte);
    if (state_ == State::value) return on_value(byte);
    const TagFinder::Step step = finder_.push(byte, kTags);
    if (state_ == State::after_value) return after_value(step);
    on_text(step.text);
    if (!step.tag.empty()) on_tag(step.tag);
  }

 private:
  void on_text(std::string_view text) {
    held_ += text;
    if (state_ == State::content || !is_blank(text)) give_up();
  }

  void on_tag(std::string_view tag) {
    if (state_ == State::named && (tag == kParameterOpen || tag == kFunctionClose)) {
      begin_function();
      return on_inner_tag(tag);
    }
    if (state_ == State::closed && tag == kCallClose) return enter(State::content);
    if (state_ != State::opened || tag != kFunctionOpen) give_up();
    held_ += tag;
    if (tag == kCallOpen) {
      state_ = State::opened;
    } else if (tag == kFunctionOpen) {
      state_ = State::name;
      word_.clear();
    } else {
      give_up();
    }
  }

  void on_inner_tag(std::string_view tag) {
    if (tag == kParameterOpen) {
      enter(State::key);
      held_ = tag;
      word_.clear();
    } else {
      end_function();
      enter(tag == kFunctionClose ? State::closed : State::content);
    }
  }

  void on_name(char byte) {
    if (byte == '\n' || byte == '<' || word_.size() == kLongestToolName) {
      if (state_ == State::key) end_function();
      give_up();
      return push(byte);
    }
    held_ += byte;
    if (byte != '>') {
      word_ += byte;
    } else if (state_ == State::key) {
      begin_value();
    } else {
      tool_ = trimmed(word_);
      state_ = State::named;
      if (tool_.empty() || !(held_.starts_with(kCallOpen) || tools_.has(tool_))) give_up();
    }
  }

  void on_value(char byte) {
    const TagFinder::Step step = finder_.push(byte, value_ends_);
    add_to_value(step.text);
    if (step.tag.ends_with(kParameterClose)) {
      enter(State::after_value);
      value_end_ = step.tag;
    } else if (!step.tag.empty()) {
      enter(State::after_value);
      value_end_.clear();
      push_all(step.tag);
    }
  }

  void after_value(const TagFinder::Step& step) {
    held_ += step.text;
    if (is_blank(step.text)) {
      if (step.tag.empty()) return;
      if (step.tag == kParameterOpen || step.tag == kFunctionClose || step.tag == kCallClose) {
        end_value();
        return on_inner_tag(step.tag);
      }
    }
    const std::string rest = held_ + step.tag + finder_.take();
    enter(State::value);
    add_to_value(value_end_);
    push_all(rest);
  }

  void release(bool cut) override {
    const std::string rest = finder_.take();
    if (state_ == State::value) {
      if (cut || rest != "\n") add_to_value(rest);
      if (cut) return stream_value();
    }
    if (state_ == State::value || state_ == State::after_value) {
      end_value();
      if (!cut) end_function();
    } else if (state_ == State::key) {
      write_key(word_);
    } else if (state_ != State::closed) {
      write_content(held_ + rest);
    }
  }

  void begin_function() {
    begin_call(tool_);
    write_arguments("{");
    first_key_ = true;
    value_ends_ = {std::string(kParameterClose), "\n</function>\n</tool_call>"};
    for (const char blank : kBlanks) value_ends_.push_back(blank + std::string(kParameterClose));
    for (const std::string& key : tools_.parameters(tool_)) {
      value_ends_.push_back(unclosed_value_end(key));
    }
  }

  void end_function() {
    write_arguments("}");
    end_call();
  }

  void write_key(std::string_view key) {
    write_arguments(std::exchange(first_key_, false) ? "\"" : ", \"");
    write_arguments(json_escaped(key));
  }

  void begin_value() {
    const std::string_view key = trimmed(word_);
    write_key(key);
    write_arguments("\": ");
    type_ = tools_.type_of(tool_, key);
    std::erase(value_ends_, unclosed_value_end(key));
    at_value_start_ = true;
    enter(State::value);
  }

  void add_to_value(std::string_view text) {
    if (text.empty()) return;
    if (std::exchange(at_value_start_, false) && is_blank(text.front())) text.remove_prefix(1);
    value_ += text;
    if (streaming_ || (value_.size() <= kBytesThatDecideAType && type_.is_string_from(value_))) {
      stream_value();
    }
  }

  void stream_value() {
    if (!std::exchange(streaming_, true)) write_arguments("\"");
    write_arguments(json_escaped(std::exchange(value_, {})));
  }

  void end_value() {
    write_arguments(std::exchange(streaming_, false) ? "\"" : type_.to_json(value_));
    value_.clear();
  }

  void push_all(std::string_view text) {
    for (const char byte : text) push(byte);
  }

  std::string word_;  // the name or key being read
  std::string tool_;
  bool first_key_ = true;

  std::vector<std::string> value_ends_;
  std::string value_end_;  // the one last seen
  ValueType type_;
  std::string value_;  // what has not been written of it
  bool at_value_start_ = false;
  bool streaming_ = false;  // its opening quote has been written
};

}  // namespace

std::unique_ptr<CallParser> qwen_xml_parser(const ToolSet& tools, ReplyPieces& out) {
  return std::make_unique<XmlParser>(tools, out);
}

}  // namespace nybble
