// The one JSON type: it reads files, requests and flags, and builds replies and reports. A value
// knows where it came from, so its errors say so. nlohmann's header is slow to compile, and stays
// behind this one.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace nybble {

inline constexpr size_t kMaxJsonBytes = 100'000'000;  // as the safetensors format limits a header
inline constexpr size_t kMaxJsonDepth = 64;
// These two limit requests only.
inline constexpr size_t kMaxJsonKeys = 2048;  // in one object, whose keys are searched in turn
inline constexpr size_t kMaxJsonValues = size_t{1} << 22;

// What a Json holds. It is ordered, because the order of a tool's keys reaches the prompt.
using JsonTree = nlohmann::ordered_json;

// Copies are cheap, and share their tree until one is changed. A key that is absent and one that is
// null are the same: not present. An accessor with no fallback throws for those, and every accessor
// throws for a value of another type.
class Json {
 public:
  struct Member;

  Json() = default;
  Json(std::nullptr_t) {}
  Json(bool value);
  Json(int64_t value);
  Json(uint64_t value);
  template <std::integral Integer>
  Json(Integer value)
      : Json(std::conditional_t<std::is_signed_v<Integer>, int64_t, uint64_t>{value}) {}
  Json(double value);
  Json(std::string_view text);
  Json(const std::string& text) : Json(std::string_view(text)) {}
  Json(const char* text) : Json(std::string_view(text)) {}
  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <class T>
  Json(const std::vector<T>& items) : Json(array()) {
    for (const T& item : items) push(item);
  }
  template <class T, class Compare>
  Json(const std::map<std::string, T, Compare>& members) : Json(object()) {
    for (const auto& [key, value] : members) add(key, value);
  }
  Json(std::initializer_list<Member> members);
  static Json array();
  static Json object();
  // Written out as it is, such as the digits of an integer that is too long for 64 bits.
  static Json verbatim(std::string_view text);

  // A file's object, in which Infinity and NaN are numbers, as Python writes them. `source` names
  // it in errors.
  static Json parse(std::string_view text, const std::string& source);
  // Not present if there is no such file.
  static Json read_if_exists(const std::filesystem::path& file);
  // A client's object, which `what` names in errors. An escape for half a surrogate pair is read as
  // U+FFFD. An integer that is too long for 64 bits becomes a float, unless it is under `messages`
  // or `keep_digits` is set: then it is verbatim.
  static Json parse_request(std::string_view text, std::string_view what, bool keep_digits = false);
  // Any value, or nothing if the text is not JSON. Throws if it nests too deep.
  static std::optional<Json> try_parse(std::string_view text, size_t max_depth = kMaxJsonDepth);

  static bool accept(std::string_view text);  // whether it is JSON, however deep

  bool present() const { return value_ != nullptr; }
  // Absent, false, "", [] or {}: the ways in which clients say that they do not use a feature.
  bool unused() const;
  bool is_object() const;
  bool is_array() const;
  bool is_text() const;
  bool operator==(const Json& other) const;
  const Json& required() const;
  const Json& required_object() const;
  const Json& otherwise(const Json& other) const { return present() ? *this : other; }

  // An absent object has no members, and an absent list no items.
  Json operator[](std::string_view key) const;
  bool contains(std::string_view key) const;  // even if its value is null
  std::vector<std::pair<std::string, Json>> members() const;
  size_t size() const;  // of a list
  Json at(size_t index) const;
  std::vector<Json> items() const;
  std::vector<int32_t> token_ids(int vocab) const;

  // Outside files, a string may spell a number or a boolean, as in vLLM.
  std::string text() const;
  std::string require_one_of(std::initializer_list<std::string_view> choices) const;
  int64_t integer(int64_t lowest, int64_t highest) const;
  double number(double lowest, double highest) const;
  std::optional<std::string> optional_text() const;
  std::optional<int> optional_integer(int lowest, int highest) const;
  std::optional<bool> optional_boolean() const;
  std::string text_or(const std::string& fallback) const;
  int integer_or(int fallback, int lowest, int highest) const;
  double number_or(double fallback, double lowest, double highest) const;
  bool boolean_or(bool fallback) const;

  // An absent value becomes an object, or a list.
  void set(std::string_view key, Json value);
  Json with(std::string_view key, Json value) const;  // a copy, with that set
  void add(std::string_view key, Json value);         // a new key, in constant time
  void update(const Json& members);
  void erase(std::string_view key);
  void push(Json value);
  void append(std::string_view key, Json value);  // to the list under that key

  // Replaces broken UTF-8. With an indent, it takes several lines.
  std::string dump(int indent = -1) const;
  const JsonTree& tree() const;

  const std::string& path() const { return path_; }
  // The same value, with another path in its errors.
  Json named(std::string path) const;
  // Throws "config.json: rope_scaling.type is "yarn", COMPLAINT".
  [[noreturn]] void refuse(std::string_view complaint) const;
  // Throws the FieldError "PATH COMPLAINT".
  [[noreturn]] void reject(std::string_view complaint) const;
  // Refuses a file's value, and rejects any other with "PATH must be EXPECTED, not VALUE".
  [[noreturn]] void must_be(std::string_view expected) const;

 private:
  struct Document;

  static Json of(JsonTree tree, std::string source = {});
  Json child(const JsonTree* value, std::string path) const;
  bool in_file() const;
  JsonTree take();
  JsonTree& own(bool object);

  std::shared_ptr<Document> document_;
  const JsonTree* value_ = nullptr;
  std::string path_;
};

struct Json::Member {
  std::string_view key;
  mutable Json value;  // so that it can be moved out of an initializer_list
};

// Json::dump of a tree.
std::string json_text(const JsonTree& tree, int indent = -1);
// `text` in quotes.
std::string json_string(std::string_view text);

// "a, b or c"
std::string alternatives(std::initializer_list<std::string_view> choices);

}  // namespace nybble
