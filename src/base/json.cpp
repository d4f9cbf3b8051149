#include "base/json.h"

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/text_file.h"

namespace nybble {
namespace {

std::string describe(const nlohmann::json* value) {
  constexpr size_t kShownCharacters = 120;
  if (value == nullptr) return "missing";
  if (value->is_number_float() && !std::isfinite(value->get<double>())) {
    return non_finite_name(value->get<double>());
  }
  const std::string text = value->dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kShownCharacters ? text : text.substr(0, kShownCharacters) + "...";
}

// Calls visit(i) for each byte outside the strings.
template <class Visit>
void visit_syntax(std::string_view text, const Visit& visit) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      visit(i);
    } else if (text[i] == '\\') {
      ++i;
    }
  }
}

// The parser knows no such numbers, so each passes through it as a string: a NUL and its name.
constexpr double kNonFinite[] = {-HUGE_VAL, HUGE_VAL, NAN};

// Empty if the text has none.
std::string quote_non_finite(std::string_view text) {
  std::string quoted;
  size_t copied = 0;
  visit_syntax(text, [&](size_t i) {
    for (const double number : kNonFinite) {
      const char* name = non_finite_name(number);
      if (text[i] != name[0] || i < copied || !text.substr(i).starts_with(name)) continue;
      quoted += format_text(R"({}"\u0000{}")", text.substr(copied, i - copied), name);
      copied = i + std::strlen(name);
    }
  });
  if (copied > 0) quoted += text.substr(copied);
  return quoted;
}

void unquote_non_finite(nlohmann::json& value) {
  if (value.is_structured()) {
    for (nlohmann::json& item : value) unquote_non_finite(item);
  } else if (value.is_string()) {
    for (const double number : kNonFinite) {
      if (value == '\0' + std::string(non_finite_name(number))) value = number;
    }
  }
}

}  // namespace

const char* non_finite_name(double number) {
  if (std::isnan(number)) return "NaN";
  return number > 0 ? "Infinity" : "-Infinity";
}

void expect_shallow_json(std::string_view text, const std::string& source) {
  int depth = 0;
  visit_syntax(text, [&](size_t i) {
    const char c = text[i];
    depth += static_cast<int>(c == '[' || c == '{') - static_cast<int>(c == ']' || c == '}');
    if (depth > kMaxJsonDepth) fail("{} nests deeper than {} levels", source, kMaxJsonDepth);
  });
}

nlohmann::json parse_shallow_object(std::string_view text, const std::string& source) {
  expect_shallow_json(text, source);
  const std::string quoted = quote_non_finite(text);
  nlohmann::json root;
  try {
    root = nlohmann::json::parse(quoted.empty() ? text : quoted);
    if (!quoted.empty()) unquote_non_finite(root);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();  // "[id] place - cause; last read: raw bytes"
    const size_t start = what.find("] ") + 2;
    fail("{} is not valid JSON ({}); mend it or download it again", source,
         what.substr(start, what.find("; last read") - start));
  }
  if (!root.is_object()) fail("{} must hold a JSON object, not {}", source, describe(&root));
  return root;
}

struct Json::Document {
  std::string source;
  nlohmann::json root;
};

Json Json::parse(std::string_view text, const std::string& source) {
  if (text.size() > kMaxJsonBytes) {
    fail("{} has {} bytes; the limit is {}", source, text.size(), kMaxJsonBytes);
  }
  refuse_lfs_pointer(text, source);
  Json json;
  json.document_ = std::make_shared<Document>(Document{source, parse_shallow_object(text, source)});
  json.value_ = &json.document_->root;
  return json;
}

Json Json::read_if_exists(const std::filesystem::path& file) {
  if (!exists_unless_broken(file)) return {};
  return parse(read_text_file(file, kMaxJsonBytes), file.string());
}

bool Json::is_object() const { return present() && value_->is_object(); }
bool Json::is_array() const { return present() && value_->is_array(); }
bool Json::is_text() const { return present() && value_->is_string(); }

Json Json::child(const nlohmann::json* value, std::string path) const {
  Json json;
  json.document_ = document_;
  json.value_ = value != nullptr && !value->is_null() ? value : nullptr;
  json.path_ = std::move(path);
  return json;
}

Json Json::operator[](const std::string& key) const {
  const nlohmann::json* found = nullptr;
  if (present()) {
    if (!is_object()) refuse("but must be an object");
    if (const auto entry = value_->find(key); entry != value_->end()) found = &*entry;
  }
  return child(found, path_.empty() ? key : path_ + "." + key);
}

std::vector<Json> Json::items() const {
  std::vector<Json> items;
  if (!present()) return items;
  if (!is_array()) refuse("but must be a list");
  for (const nlohmann::json& item : *value_) {
    items.push_back(child(&item, path_ + '[' + std::to_string(items.size()) + ']'));
  }
  return items;
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  std::vector<std::pair<std::string, Json>> members;
  if (!present()) return members;
  if (!is_object()) refuse("but must be an object");
  members.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, child(&value, path_.empty() ? key : path_ + "." + key));
  }
  return members;
}

std::string Json::text() const {
  if (!present() || !value_->is_string()) refuse("but must be a string");
  return value_->get<std::string>();
}

int64_t Json::integer(int64_t lowest, int64_t highest) const {
  // A double is exact in every range that we accept, and 8192.0 does occur for 8192.
  const double value = present() && value_->is_number() ? value_->get<double>() : NAN;
  if (value != std::floor(value) || value < static_cast<double>(lowest) ||
      value > static_cast<double>(highest)) {
    refuse(format_text("but must be a whole number from {} to {}", lowest, highest));
  }
  return static_cast<int64_t>(value);
}

double Json::number(double lowest, double highest) const {
  const double value = present() && value_->is_number() ? value_->get<double>() : NAN;
  if (!(value >= lowest && value <= highest)) {
    refuse(format_text("but must be a number from {} to {}", lowest, highest));
  }
  return value;
}

std::string Json::text_or(const std::string& fallback) const {
  return present() ? text() : fallback;
}

int Json::integer_or(int fallback, int lowest, int highest) const {
  return present() ? static_cast<int>(integer(lowest, highest)) : fallback;
}

double Json::number_or(double fallback, double lowest, double highest) const {
  return present() ? number(lowest, highest) : fallback;
}

bool Json::boolean_or(bool fallback) const {
  if (!present()) return fallback;
  if (!value_->is_boolean()) refuse("but must be true or false");
  return value_->get<bool>();
}

void Json::refuse(std::string_view complaint) const {
  fail("{}: {} is {}, {}", document_ ? document_->source : "JSON", path_, describe(value_),
       complaint);
}

}  // namespace nybble
