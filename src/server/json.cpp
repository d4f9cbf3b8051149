#include "server/json.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <map>

#include "server/api_error.h"

namespace nybble::server {
namespace {

// Builds a value within the limits, in linear time. Json::parse would search an object for each new
// key, and copy all that the object holds whenever it grows.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Builder(const std::string& what, Json& result) : what_(what), result_(result) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }  // Text has none.
  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_array() override { return add(leave().values); }

  bool key(std::string& key) override {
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
  Json& result_;
  std::vector<Open> open_;
  size_t count_ = 0;
};

std::string describe(const Json& value) {
  if (value.is_array()) return value.empty() ? "an empty list" : "a list";
  return value.is_object() ? "an object" : abridged(json_text(value));
}

// 5.0 counts: some clients have only one kind of number.
std::optional<int64_t> whole_number(const Json& value) {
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
  Json value;
  Builder builder(what, value);
  Json::sax_parse(text, &builder);
  if (!value.is_object()) {
    throw ApiError(400, format_text("{} must be a JSON object, not {}", what, describe(value)));
  }
  return value;
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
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

bool Field::boolean(bool fallback) const {
  if (!present()) return fallback;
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
  if (!value_->is_number() || value_->get<double>() < lowest || value_->get<double>() > highest) {
    must_be(format_text("a number from {} to {}", lowest, highest));
  }
  return value_->get<float>();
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
