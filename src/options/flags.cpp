#include "options/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace nybble {
namespace {

template <class Number>
std::optional<Number> read_all(std::string_view text) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end) return std::nullopt;
  return value;
}

}  // namespace

std::string Flag::main_name() const {
  const std::vector<std::string> all = split(names, ',');
  const auto found =
      std::ranges::find_if(all, [](const auto& name) { return name.starts_with("--"); });
  return found == all.end() ? all.front() : *found;
}

int64_t parse_integer(std::string_view text, int64_t lowest, int64_t highest) {
  const auto value = read_all<int64_t>(text);
  if (!value || *value < lowest || *value > highest) {
    fail("must be an integer from {} to {}, not '{}'", lowest, highest, text);
  }
  return *value;
}

double parse_number(std::string_view text, double lowest, double highest) {
  const auto value = read_all<double>(text);
  if (!value || !(*value >= lowest && *value <= highest)) {
    fail("must be a number from {} to {}, not '{}'", lowest, highest, text);
  }
  return *value;
}

size_t parse_gibibytes(std::string_view text) {
  return static_cast<size_t>(parse_number(text, 0, 1 << 20) * (1 << 30));
}

int64_t parse_count(std::string_view text, int64_t highest) {
  constexpr std::string_view kSuffixes = "kmgtKMGT";
  const size_t suffix = text.empty() ? std::string_view::npos : kSuffixes.find(text.back());
  double count = 0;
  if (suffix == std::string_view::npos) {
    count = static_cast<double>(read_all<int64_t>(text).value_or(0));
  } else {
    const double unit = std::pow(suffix < 4 ? 1000 : 1024, suffix % 4 + 1);
    count = std::round(read_all<double>(text.substr(0, text.size() - 1)).value_or(0) * unit);
  }
  if (!(count >= 1 && count <= static_cast<double>(highest))) {
    fail("must be a count from 1 to {}, such as 4096, 32K or 32k, not '{}'", highest, text);
  }
  return static_cast<int64_t>(count);
}

std::vector<int> parse_counts(std::string_view text) {
  std::vector<int> counts;
  for (const std::string& part : split(text, ',')) {
    counts.push_back(static_cast<int>(parse_count(part)));
  }
  return counts;
}

void require_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  if (std::ranges::count(choices, text) == 0)
    fail("must be {}, not '{}'", alternatives(choices), text);
}

std::optional<bool> read_boolean(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::string flag_text(const Json& value) {
  return value.is_text() || !value.present() ? value.text_or("") : value.dump();
}

Json guess_value(const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  return Json::try_parse(text).value_or(text);
}

Json object_in(const Json& value) {
  if (value.is_object()) return value.named("");
  try {
    return Json::parse_request(flag_text(value), "it");
  } catch (const Error& error) {
    fail("must be a JSON object, not '{}': {}", abridged(flag_text(value)), error.what());
  }
}

std::vector<std::string> texts_in(const Json& value) {
  const Json list = value.is_text() ? guess_value(value.text()) : value;
  if (!list.is_array() || !std::ranges::all_of(list.items(), &Json::is_text)) {
    fail(R"(must be a JSON list of strings, such as '["a", "b"]', not '{}')",
         abridged(flag_text(value)));
  }
  std::vector<std::string> texts;
  for (const Json& item : list.items()) texts.push_back(item.text());
  return texts;
}

Flag text_flag(std::string names, std::string value_name, std::string help, std::string& target) {
  return {std::move(names), std::move(value_name), std::move(help),
          [&target](const std::string& value) { target = value; }};
}

Flag switch_flag(std::string names, std::string help, bool& target) {
  return {std::move(names), "", std::move(help),
          [&target](const std::string& value) { target = value == "true"; }, Flag::Takes::nothing};
}

Flag json_flag(bool& target) { return switch_flag("--json", "Print the report as JSON", target); }

Flag boolean_flag(const std::string& names, std::string help, std::function<void(bool)> set) {
  return {format_text("{},!--no-{}", names, names.substr(names.rfind("--") + 2)), "",
          std::move(help),
          [set = std::move(set)](const std::string& value) { set(value == "true"); },
          Flag::Takes::nothing};
}

Flag object_flag(std::string names, std::string help, std::function<void(const Json&)> set) {
  return {.names = std::move(names),
          .value_name = "JSON",
          .help = std::move(help),
          .takes = Flag::Takes::object,
          .set_json = std::move(set)};
}

void add_group(std::vector<Flag>& flags, const char* heading, std::vector<Flag> group) {
  for (Flag& flag : group) {
    flag.group = heading;
    flags.push_back(std::move(flag));
  }
}

}  // namespace nybble
