#include "base/json_parser.h"

#include <nlohmann/json.hpp>

#include <charconv>
#include <cmath>
#include <map>

#include "base/simd_json.h"

namespace nybble {
namespace {

// simdjson's index of a text may take 14 times its size, before any limit can be checked.
constexpr size_t kMaxIndexedBytes = size_t{2} << 20;

// The library knows no such numbers, so each passes through it as a string: a NUL and its name.
constexpr double kNonFinite[] = {-HUGE_VAL, HUGE_VAL, NAN};

// Empty if the text has none.
std::string with_non_finite_quoted(std::string_view text) {
  std::string quoted;
  size_t copied = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string && text[at] == '\\') ++at;
    if (in_string || at < copied) continue;
    for (const double number : kNonFinite) {
      const std::string_view name = non_finite_name(number);
      if (!text.substr(at).starts_with(name)) continue;
      quoted += format_text(R"({}"\u0000{}")", text.substr(copied, at - copied), name);
      copied = at + name.size();
    }
  }
  if (copied > 0) quoted += text.substr(copied);
  return quoted;
}

// The UTF-16 code unit of an escape \uXXXX at the front of `text`, or else 0.
uint32_t escaped_unit(std::string_view text) {
  if (text.size() < 6 || !text.starts_with("\\u")) return 0;
  uint32_t unit = 0;
  const char* end = text.data() + 6;
  return std::from_chars(text.data() + 2, end, unit, 16).ptr == end ? unit : 0;
}

// JavaScript writes a lone surrogate when it cuts a string inside an emoji. Empty if there is none.
std::string without_lone_surrogates(std::string_view text) {
  constexpr uint32_t kHigh = 0xD800 >> 10;
  constexpr uint32_t kLow = 0xDC00 >> 10;
  std::string repaired;
  for (size_t at = 0; (at = text.find('\\', at)) != std::string_view::npos; at += 2) {
    const uint32_t half = escaped_unit(text.substr(at)) >> 10;
    if (half == kHigh && escaped_unit(text.substr(at + 6)) >> 10 == kLow) {
      at += 6;
    } else if (half == kHigh || half == kLow) {
      if (repaired.empty()) repaired = text;
      repaired.replace(at + 2, 4, "fffd");
    }
  }
  return repaired;
}

// Appends the item if it is a whole number, and not negative. Lists of token ids are long, and
// without inlining this takes as long as parsing them.
[[gnu::flatten]] bool append_if_id(simdjson::dom::element item, JsonTree::array_t& array) {
  uint64_t id = 0;
  if (item.get(id) != simdjson::SUCCESS) return false;
  array.emplace_back(id);
  return true;
}

class TreeBuilder final : public nlohmann::json_sax<JsonTree> {
 public:
  TreeBuilder(const ParseRules& rules, JsonTree& result) : rules_(rules), result_(result) {}

  std::optional<std::string> fault;

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& text) override {
    const bool kept =
        (rules_.keep_digits || in_messages_) && text.find_first_of(".eE") == text.npos;
    return kept ? add(JsonTree::binary({text.begin(), text.end()})) : add(value);
  }
  bool string(std::string& value) override {
    for (const double number : kNonFinite) {
      const bool marked = rules_.file && value.starts_with('\0');
      if (marked && value.substr(1) == non_finite_name(number)) return add(number);
    }
    return add(std::move(value));
  }
  bool binary(binary_t& /*value*/) override { return false; }  // Text has none.
  bool start_object(size_t /*size*/) override { return enter(JsonTree::object()); }
  bool start_array(size_t /*size*/) override { return enter(JsonTree::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    JsonTree value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  bool key(std::string& key) override {
    if (rules_.request && open_.size() == 1) in_messages_ = key == "messages";
    Open& open = open_.back();
    const auto [position, is_new] = open.positions.try_emplace(key, open.value.size());
    if (is_new) append_member(open.value, std::move(key), nullptr);
    open.next = position->second;
    if (rules_.request && open.value.size() > kMaxJsonKeys) {
      exceeds(kMaxJsonKeys, "keys in one object");
    }
    return true;
  }

  // The same events, from a document that simdjson has parsed.
  void replay(simdjson::dom::element element) {
    using Type = simdjson::dom::element_type;
    switch (element.type()) {
      case Type::ARRAY: {
        const simdjson::dom::array items = element.get_array().value();
        enter(JsonTree::array());
        auto& array = open_.back().value.get_ref<JsonTree::array_t&>();
        array.reserve(std::min(items.size(), kMaxJsonValues));
        for (const simdjson::dom::element item : items) {
          if (count_ < kMaxJsonValues && append_if_id(item, array)) {
            ++count_;
          } else {
            replay(item);
          }
        }
        end_array();
        return;
      }
      case Type::OBJECT: {
        const simdjson::dom::object members = element.get_object().value();
        enter(JsonTree::object());
        for (const auto [name, value] : members) {
          std::string text(name);
          key(text);
          replay(value);
        }
        end_object();
        return;
      }
      default:
        add(scalar(element));
    }
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const JsonTree::exception& error) override {
    const std::string_view reason = error.what();
    fault = reason.substr(reason.find(' ') + 1);  // after "[json.exception.parse_error.101]"
    return false;
  }

 private:
  // A list or an object whose end is still to come.
  struct Open {
    JsonTree value;
    std::map<std::string, size_t> positions;  // of the members; the last value of a key wins
    size_t next = 0;
  };

  static JsonTree scalar(simdjson::dom::element element) {
    if (element.is_string()) return element.get_string().value();
    if (element.is_uint64()) return element.get_uint64().value();
    if (element.is_int64()) return element.get_int64().value();
    if (element.is_double()) return element.get_double().value();
    if (element.is_bool()) return element.get_bool().value();
    return nullptr;
  }

  [[noreturn]] void exceeds(size_t limit, std::string_view things) const {
    fail("{} has more than {} {}", rules_.what, limit, things);
  }

  bool add(JsonTree value) {
    if (rules_.request && ++count_ > kMaxJsonValues) exceeds(kMaxJsonValues, "values");
    if (open_.empty()) {
      result_ = std::move(value);
    } else if (Open& open = open_.back(); open.value.is_array()) {
      open.value.push_back(std::move(value));
    } else {
      open.value.get_ref<JsonTree::object_t&>().data()[open.next].second = std::move(value);
    }
    return true;
  }

  // Copying, comparing and printing a tree all recurse as deep as it nests.
  bool enter(JsonTree empty) {
    if (open_.size() == rules_.max_depth) {
      if (rules_.request) exceeds(rules_.max_depth, "levels of nesting");
      fail("{} nests deeper than {} levels", rules_.what, rules_.max_depth);
    }
    open_.emplace_back().value = std::move(empty);
    return true;
  }

  const ParseRules& rules_;
  JsonTree& result_;
  std::vector<Open> open_;
  bool in_messages_ = false;
  size_t count_ = 0;
};

}  // namespace

std::optional<std::string> parse_tree(std::string_view text, const ParseRules& rules,
                                      JsonTree& tree) {
  const std::string rewritten = rules.file      ? with_non_finite_quoted(text)
                                : rules.request ? without_lone_surrogates(text)
                                                : "";
  if (!rewritten.empty()) text = rewritten;
  TreeBuilder builder(rules, tree);
  // A conversation comes whole with every turn, and simdjson reads it several times as fast. But it
  // takes no integer beyond 64 bits, and does not say where a fault lies.
  if (rules.request && text.size() <= kMaxIndexedBytes) {
    simdjson::dom::parser parser;
    if (const auto root = parser.parse(text.data(), text.size());
        root.error() == simdjson::SUCCESS) {
      builder.replay(root.value_unsafe());
      return std::nullopt;
    }
  }
  JsonTree::sax_parse(text, &builder);
  return builder.fault;
}

bool Json::accept(std::string_view text) { return JsonTree::accept(text); }

const char* non_finite_name(double number) {
  if (std::isnan(number)) return "NaN";
  return number > 0 ? "Infinity" : "-Infinity";
}

void append_member(JsonTree& object, std::string key, JsonTree value) {
  auto& members = object.get_ref<JsonTree::object_t&>();
  if (members.size() == members.capacity()) {
    JsonTree::object_t larger;
    larger.reserve(2 * members.size() + 2);
    for (auto& [name, member] : members) larger.emplace_back(name, std::move(member));
    members.swap(larger);
  }
  members.emplace_back(std::move(key), std::move(value));
}

}  // namespace nybble
