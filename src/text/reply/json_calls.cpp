// Calls written as {"name": NAME, "arguments": {...}}. Hermes puts each between tags. Llama says
// "parameters", and writes them bare, at the start of its answer or after <|python_tag|>.
#include <nlohmann/json.hpp>

#include <array>
#include <cstdint>
#include <utility>

#include "text/reply/call_parser.h"

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kDeepestHeldCall = 64;  // Writing JSON recurses.

// Follows the strings and brackets of JSON, without checking it.
struct Nesting {
  int depth = 0;
  bool in_string = false;
  bool escaped = false;

  void push(char byte) {
    if (in_string) {
      if (std::exchange(escaped, false)) return;
      escaped = byte == '\\';
      in_string = byte != '"';
    } else if (byte == '"') {
      in_string = true;
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if (byte == '}' || byte == ']') {
      --depth;
    }
  }
};

enum class State : uint8_t {
  content,
  opened,     // an object may follow
  head,       // in an object that is not yet known to be a call
  arguments,  // in those of a call that has been named, which pass straight through
  tail,       // the call's closing brace may follow
  closed,     // its closing tag may follow
};

class JsonParser final : public MarkupParser<State> {
 public:
  JsonParser(ToolSet tools, bool bare, ReplyPieces& out)
      : MarkupParser(std::move(tools), bare ? State::opened : State::content, out),
        bare_(bare),
        tags_(bare ? std::array{kPythonTag, kPythonTag} : std::array{kCallOpen, kCallClose}) {}

  void push(char byte) override {
    if (state_ == State::head) return on_head(byte);
    if (state_ == State::arguments) return on_arguments(byte);
    const TagFinder::Step step = finder_.push(byte, tags_);
    // Text that was held back starts with '<', so only the newest byte can start an object.
    for (const char passed : step.text) on_text(passed);
    if (!step.tag.empty()) on_tag(step.tag);
  }

 private:
  void on_text(char byte) {
    if (byte == '{' && (state_ == State::opened || (bare_ && state_ == State::closed))) {
      state_ = State::head;
      nesting_ = {};
      object_start_ = held_.size();
      tried_streaming_ = false;
      on_head(byte);
    } else if (byte == '}' && state_ == State::tail) {
      enter(State::closed);
    } else if (byte == ';' && bare_ && state_ == State::closed) {
      enter(State::opened);
    } else {
      held_ += byte;
      if (state_ == State::content || !is_blank(byte)) give_up();
    }
  }

  void on_tag(std::string_view tag) {
    if (tag == kCallClose && (state_ == State::tail || state_ == State::closed)) {
      return enter(State::content);
    }
    give_up();
    if (tag == kCallClose) return write_content(tag);
    state_ = State::opened;
    if (!bare_) held_ = tag;  // Llama's tag is a special token, and never text.
  }

  void on_head(char byte) {
    if (!nesting_.in_string && byte == '<') {
      give_up();
      return push(byte);
    }
    nesting_.push(byte);
    if (nesting_.depth == 0) {
      held_ += byte;
      return read_whole_call();
    }
    const bool structural = !nesting_.in_string && byte != '"';
    const bool ends_key = structural && byte == ':' && nesting_.depth == 1;
    if (ends_key) at_arguments_ = key_is("\"arguments\"") || key_is("\"parameters\"");
    const bool foreign_key =
        ends_key && !at_arguments_ && !key_is("\"name\"") && !key_is("\"type\"");
    held_ += byte;
    if ((bare_ && foreign_key) || nesting_.depth > kDeepestHeldCall) return give_up();
    if (structural && byte == '{' && nesting_.depth == 2 && at_arguments_ &&
        !std::exchange(tried_streaming_, true) && begin(parse_held("}}"))) {
      write_arguments("{");
      enter(State::arguments);
    }
  }

  void on_arguments(char byte) {
    // Models break lines inside strings, which JSON does not allow.
    const bool raw_control =
        nesting_.in_string && !nesting_.escaped && static_cast<unsigned char>(byte) < ' ';
    if (!nesting_.in_string && byte == '<') {
      enter(State::closed);
      return push(byte);
    }
    write_arguments(raw_control ? json_escaped({&byte, 1}) : std::string(1, byte));
    nesting_.push(byte);
    if (nesting_.depth > 1) return;
    end_call();
    enter(State::tail);
  }

  // For a call whose arguments are absent, come before its name, or are inside a string.
  void read_whole_call() {
    const Json call = parse_held("");
    if (!call.is_object()) return give_up();
    Json arguments = call.value("arguments", call.value("parameters", Json()));
    if (arguments.is_null() && !bare_) arguments = Json::object();
    if (!(arguments.is_object() || arguments.is_string()) || !begin(call)) return give_up();
    write_arguments(arguments.is_string() ? arguments.get<std::string>() : arguments.dump());
    end_call();
    enter(State::closed);
  }

  // With no tag to mark it, only a known name tells a call from an answer in JSON.
  bool begin(const Json& call) {
    if (!call.is_object() || !call.contains("name") || !call["name"].is_string()) return false;
    const auto& name = call["name"].get_ref<const std::string&>();
    if (name.empty() || (bare_ && !tools_.has(name))) return false;
    begin_call(name);
    return true;
  }

  void release(bool /*cut*/) override {
    if (state_ != State::tail && state_ != State::closed) write_content(held_ + finder_.take());
  }

  bool key_is(std::string_view quoted) const { return trimmed(held_).ends_with(quoted); }

  Json parse_held(std::string_view ending) const {
    return Json::parse(held_.substr(object_start_).append(ending), nullptr, false);
  }

  bool bare_;
  std::array<std::string_view, 2> tags_;
  size_t object_start_ = 0;
  Nesting nesting_;
  bool at_arguments_ = false;  // the last key named them
  bool tried_streaming_ = false;
};

}  // namespace

std::unique_ptr<CallParser> hermes_parser(const ToolSet& tools, ReplyPieces& out) {
  return std::make_unique<JsonParser>(tools, false, out);
}

std::unique_ptr<CallParser> llama_json_parser(const ToolSet& tools, ReplyPieces& out) {
  return std::make_unique<JsonParser>(tools, true, out);
}

}  // namespace nybble
