#include "server/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "server/api_error.h"

namespace nybble::server {
namespace {

// Builds a value within the limits, in linear time. Json::parse would search an object for each new
// key, and copy all that the object holds whenever it grows.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(const std::string& what, bool exact, Json& result)
      : what_(what), exact_(exact), result_(result) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& text) override {
    const bool keeps_digits = (exact_ || in_messages_) && text.find_first_of(".eE") == text.npos;
    return keeps_digits ? add(Json::binary({text.begin(), text.end()})) : add(value);
  }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // Text has none.
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_array() override { return add(leave().values); }

  bool key(std::string& key) override {
    if (open_.size() == 1) in_messages_ = key == "messages";
    Open& open = open_.back();
    open.next = open.positions.try_emplace(std::move(key), open.values.size()).first->second;
    if (open.positions.size() > kMaxJsonKeys) exceeds(kMaxJsonKeys, "keys in one object");
    return true;
  }

  bool end_object() override {
    Open open = leave();
    std::vector<const std::string*> keys(open.values.size());
    for (const auto& [key, position] : open.positions) keys[position] = &key;
    Json::object_t object;
    object.reserve(keys.size());
    for (size_t index = 0; index < keys.size(); ++index) {
      object.emplace_back(*keys[index], std::move(open.values[index]));
    }
    return add(std::move(object));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view reason = error.what();
    reason.remove_prefix(reason.find(' ') + 1);  // "[json.exception.parse_error.101] "
    throw ApiError(400, format_text("{} is not valid JSON: {}", what_, abridged(reason, 240)));
  }

 private:
  // A list or an object whose end is still to come.
  struct Open {
    Json::array_t values;
    std::map<std::string, size_t> positions;  // of each key's value; the last value of a key wins
    size_t next = 0;
  };

  [[noreturn]] void exceeds(size_t limit, std::string_view things) const {
    throw ApiError(400, format_text("{} has more than {} {}", what_, limit, things));
  }

  bool add(Json value) {
    if (++count_ > kMaxJsonValues) exceeds(kMaxJsonValues, "values");
    if (open_.empty()) {
      result_ = std::move(value);
      return true;
    }
    Open& open = open_.back();
    if (open.next == open.values.size()) open.values.emplace_back();
    open.values[open.next++] = std::move(value);
    return true;
  }

  bool enter() {
    if (open_.size() == kMaxJsonDepth) exceeds(kMaxJsonDepth, "levels of nesting");
    open_.emplace_back();
    return true;
  }

  Open leave() {
    Open open = std::move(open_.back());
    open_.pop_back();
    return open;
  }

  const std::string& what_;
  bool exact_;
  bool in_messages_ = false;
  Json& result_;
  std::vector<Open> open_;
  size_t count_ = 0;
};

std::string describe(const Json& value) {
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  return value.is_object() ? "an object" : abridged(json_text(value));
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

Json parse_object(std::string_view text, const std::string& what, bool exact) {
  Json value;
  Builder builder(what, exact, value);
  const std::string repaired = without_lone_surrogates(text);
  Json::sax_parse(repaired.empty() ? text : std::string_view(repaired), &builder);
  if (!value.is_object()) {
    throw ApiError(400, format_text("{} must be a JSON object, not {}", what, describe(value)));
  }
  return value;
}

bool holds_digits(const Json& value) {
  return value.is_structured() ? std::any_of(value.begin(), value.end(), holds_digits)
                               : value.is_binary();
}

// The number that a string spells, or else null.
Json spelled_number(const Json& text) {
  constexpr size_t kLongest = 40;
  const auto& spelling = text.get_ref<const std::string&>();
  const Json value = spelling.size() <= kLongest ? Json::parse(spelling, nullptr, false) : Json();
  return value.is_number() ? value : Json();
}

// 5.0 counts: some clients have only one kind of number.
std::optional<int64_t> whole_number(const Json& value) {
  if (value.is_string()) return whole_number(spelled_number(value));
  if (value.is_number_float()) {
    const auto real = value.get<double>();
    if (std::abs(real) > 0x1p53 || real != std::floor(real)) return std::nullopt;
    return static_cast<int64_t>(real);
  }
  if (!value.is_number_integer()) return std::nullopt;
  const auto whole = value.get<int64_t>();
  if (value.is_number_unsigned() && whole < 0) return std::nullopt;
  return whole;
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& what) {
  return parse_object(text, what, false);
}

Json parse_exact_json_object(std::string_view text, const std::string& what) {
  return parse_object(text, what, true);
}

std::string json_text(const Json& value) {
  if (!holds_digits(value)) return value.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (value.is_binary()) return {value.get_binary().begin(), value.get_binary().end()};
  std::string members;
  for (const auto& member : value.items()) {
    if (!members.empty()) members += ',';
    if (value.is_object()) members += json_string(member.key()) + ':';
    members += json_text(member.value());
  }
  return value.is_object() ? '{' + members + '}' : '[' + members + ']';
}

std::string json_string(std::string_view text) { return json_text(Json(text)); }

std::string abridged(std::string_view text, size_t limit) {
  return text.size() <= limit ? std::string(text) : std::string(text.substr(0, limit)) + "...";
}

Field::Field(const Json* value, std::string path)
    : value_(value != nullptr && value->is_null() ? nullptr : value), path_(std::move(path)) {}

bool Field::unused() const {
  if (!present()) return true;
  if (value_->is_boolean()) return !value_->get<bool>();
  return is_text() ? value_->get_ref<const std::string&>().empty() : value_->empty();
}

bool Field::is_text() const { return present() && value_->is_string(); }

bool Field::is_list() const { return present() && value_->is_array(); }

const Field& Field::required() const {
  if (!present()) reject("is required");
  return *this;
}

const Json& Field::object() const {
  if (!json().is_object()) must_be("an object");
  return *value_;
}

Field Field::operator[](std::string_view name) const {
  std::string path = path_.empty() ? std::string(name) : format_text("{}.{}", path_, name);
  if (!present()) return {nullptr, std::move(path)};
  if (!value_->is_object()) must_be("an object");
  const auto member = value_->find(name);
  return {member == value_->end() ? nullptr : &*member, std::move(path)};
}

std::vector<std::string> Field::keys() const {
  std::vector<std::string> names;
  if (!present()) return names;
  if (!value_->is_object()) must_be("an object");
  for (const auto& member : value_->items()) names.push_back(member.key());
  return names;
}

size_t Field::size() const {
  if (!present()) return 0;
  if (!is_list()) must_be("a list");
  return value_->size();
}

Field Field::at(size_t index) const {
  return {&json().at(index), format_text("{}[{}]", path_, index)};
}

std::vector<Field> Field::items() const {
  std::vector<Field> all;
  all.reserve(size());
  for (size_t index = 0; index < size(); ++index) all.push_back(at(index));
  return all;
}

bool Field::boolean(bool fallback) const {
  if (!present()) return fallback;
  if (*value_ == "true" || *value_ == "True") return true;
  if (*value_ == "false" || *value_ == "False") return false;
  if (!value_->is_boolean()) must_be("true or false");
  return value_->get<bool>();
}

std::optional<int64_t> Field::integer(int64_t lowest, int64_t highest) const {
  if (!present()) return std::nullopt;
  const auto whole = whole_number(*value_);
  if (!whole || *whole < lowest || *whole > highest) {
    must_be(format_text("an integer from {} to {}", lowest, highest));
  }
  return whole;
}

std::optional<float> Field::number(double lowest, double highest) const {
  if (!present()) return std::nullopt;
  const Json value = is_text() ? spelled_number(*value_) : value_->is_number() ? *value_ : Json();
  if (!value.is_number() || value.get<double>() < lowest || value.get<double>() > highest) {
    must_be(format_text("a number from {} to {}", lowest, highest));
  }
  return value.get<float>();
}

std::optional<std::string> Field::text() const {
  if (!present()) return std::nullopt;
  return required_text();
}

std::string Field::required_text() const {
  if (!json().is_string()) must_be("a string");
  return value_->get<std::string>();
}

std::vector<Token> Field::tokens(int vocab) const {
  std::vector<Token> ids(size());
  for (size_t index = 0; index < ids.size(); ++index) {
    const int64_t id = whole_number((*value_)[index]).value_or(-1);
    if (id < 0 || id >= vocab) at(index).must_be(format_text("a token id from 0 to {}", vocab - 1));
    ids[index] = static_cast<Token>(id);
  }
  return ids;
}

void Field::reject(std::string_view complaint) const {
  throw ApiError(400, format_text("{} {}", path_, complaint), path_);
}

void Field::must_be(std::string_view expected) const {
  reject(format_text("must be {}, not {}", expected, present() ? describe(*value_) : "null"));
}

}  // namespace nybble::server
