// Reads untrusted JSON. Whatever is wrong becomes a 400 that names the field.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace nybble::server {

// Ordered, because the order of a tool's keys reaches the prompt.
using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonKeys = 2048;  // in one object, whose keys are searched in turn
inline constexpr size_t kMaxJsonValues = size_t{1} << 22;

// `what` names the text in messages. An escape for half a surrogate pair is read as U+FFFD.
// Under the member `messages`, an integer that is too long for 64 bits keeps its digits, as a
// binary value which json_text and the chat template print. Elsewhere it becomes a float.
Json parse_json_object(std::string_view text, const std::string& what);
// The same, with the digits of every integer kept.
Json parse_exact_json_object(std::string_view text, const std::string& what);

// Both replace broken UTF-8.
std::string json_text(const Json& value);
std::string json_string(std::string_view text);

// A value in a request, which may be absent, with its path. Null counts as absent.
class Field {
 public:
  explicit Field(const Json& root) : value_(&root) {}

  bool present() const { return value_ != nullptr; }
  // Absent, false, "", [] or {}: the ways in which clients say that they do not use a feature.
  bool unused() const;
  bool is_text() const;
  bool is_list() const;
  const std::string& path() const { return path_; }
  const Json& json() const { return *required().value_; }
  const Json& object() const;
  const Field& required() const;

  // Of an object. An absent object has no members.
  Field operator[](std::string_view name) const;
  std::vector<std::string> keys() const;
  // Of a list. An absent list is empty.
  size_t size() const;
  Field at(size_t index) const;
  std::vector<Field> items() const;

  // These three also read their value from a string, as vLLM does.
  bool boolean(bool fallback) const;
  std::optional<int64_t> integer(int64_t lowest, int64_t highest) const;
  std::optional<float> number(double lowest, double highest) const;
  std::optional<std::string> text() const;
  std::string required_text() const;
  std::vector<Token> tokens(int vocab) const;

  // Throws "PATH COMPLAINT".
  [[noreturn]] void reject(std::string_view complaint) const;
  // Throws "PATH must be EXPECTED, not VALUE".
  [[noreturn]] void must_be(std::string_view expected) const;

 private:
  Field(const Json* value, std::string path);

  const Json* value_;
  std::string path_;
};

// The start of a text that may be very long, for a message.
std::string abridged(std::string_view text, size_t limit = 80);

}  // namespace nybble::server
