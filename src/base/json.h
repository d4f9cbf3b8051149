// Reads JSON that comes from outside. A value knows where it came from, so its errors say so.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nybble {

inline constexpr size_t kMaxJsonBytes = 100'000'000;  // as the safetensors format limits a header
inline constexpr int kMaxJsonDepth = 64;

// Copying, comparing or printing a parsed value recurses, so check its text first.
void expect_shallow_json(std::string_view text, const std::string& source);
// After that check. Takes Infinity, -Infinity and NaN for numbers, as Python writes and reads them.
// Errors name `source`.
nlohmann::json parse_shallow_object(std::string_view text, const std::string& source);
const char* non_finite_name(double number);  // one of those three

// A key that is absent and one that is null are the same: not present. An accessor with no
// fallback throws for those, and every accessor throws for a value of another type.
class Json {
 public:
  Json() = default;
  // The text must hold an object. `source` names it in errors.
  static Json parse(std::string_view text, const std::string& source);
  // Not present if there is no such file.
  static Json read_if_exists(const std::filesystem::path& file);

  bool present() const { return value_ != nullptr; }
  bool is_object() const;
  bool is_array() const;
  bool is_text() const;

  Json operator[](const std::string& key) const;
  const Json& otherwise(const Json& other) const { return present() ? *this : other; }
  std::vector<Json> items() const;                            // empty if not present
  std::vector<std::pair<std::string, Json>> members() const;  // empty if not present

  std::string text() const;
  int64_t integer(int64_t lowest, int64_t highest) const;
  double number(double lowest, double highest) const;
  std::string text_or(const std::string& fallback) const;
  int integer_or(int fallback, int lowest, int highest) const;
  double number_or(double fallback, double lowest, double highest) const;
  bool boolean_or(bool fallback) const;

  // Throws "config.json: rope_scaling.type is "yarn", <complaint>".
  [[noreturn]] void refuse(std::string_view complaint) const;

 private:
  struct Document;
  Json child(const nlohmann::json* value, std::string path) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
};

}  // namespace nybble
