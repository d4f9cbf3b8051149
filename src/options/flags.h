// Flags as plain data, and parsers for their values. Each parser throws an Error of the form
// "must be X, not 'Y'".
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/blanks.h"
#include "base/json.h"
#include "base/numbers.h"

namespace nybble {

struct Flag {
  enum class Takes : uint8_t {
    nothing,    // `set` gets "true", or "false" for a name that is declared as !--no-x
    value,      // the last one given counts
    object,     // the same for a JSON object, whose members may also come as --flag.key=value
    json_list,  // the same for a JSON list
    repeated,   // one value each time, and `set` gets them all in turn
    list,       // the same, with any number of values each time
    secrets,    // a list, where a value that is left empty is passed on and not skipped
  };

  std::string names;  // "-p,--prompt"; a name without dashes is positional
  std::string value_name;
  std::string help;  // empty leaves the flag out of --help
  // Throws an Error that says what the value must be. The flag's name is added to it.
  std::function<void(const std::string& value)> set;
  Takes takes = Takes::value;
  std::string group = "OPTIONS";  // a heading in --help
  // Takes the place of `set` in a JSON flag. From a command line it gets a string.
  std::function<void(const Json& value)> set_json;

  bool takes_several() const { return takes == Takes::list || takes == Takes::secrets; }
  // The name that messages use: the first long one, or else the positional one.
  std::string main_name() const;
};

int64_t parse_integer(std::string_view text, int64_t lowest, int64_t highest = kLargestInt);
double parse_number(std::string_view text, double lowest, double highest);
// In bytes, from a number of GiB up to 2^20.
size_t parse_gibibytes(std::string_view text);
// A positive count as vLLM reads it: 32K is 32768, 32k is 32000, 1.5m is 1500000; also G and T.
int64_t parse_count(std::string_view text, int64_t highest = kLargestInt);
// Such counts, separated by commas.
std::vector<int> parse_counts(std::string_view text);
void require_one_of(std::string_view text, std::initializer_list<std::string_view> choices);
// YAML's words for true and false, in any case. Nothing for other text.
std::optional<bool> read_boolean(std::string_view text);

// A string as it is, nothing as "", and any other value as JSON.
std::string flag_text(const Json& value);
// What text means where nothing gives its type: JSON, True or False, or else a string.
Json guess_value(const std::string& text);
// These two also take a string that spells the value.
Json object_in(const Json& value);
std::vector<std::string> texts_in(const Json& value);

// The commonest kinds of flag. `target` must outlive the flag.
Flag text_flag(std::string names, std::string value_name, std::string help, std::string& target);
Flag switch_flag(std::string names, std::string help, bool& target);
template <class Count>
Flag count_flag(std::string names, std::string help, Count& target, int64_t highest = kLargestInt) {
  return {std::move(names), "N", std::move(help),
          [&target, highest](const std::string& value) { target = parse_count(value, highest); }};
}
Flag json_flag(bool& target);
// A switch that also has the form --no-x. The last of `names` is the long one.
Flag boolean_flag(const std::string& names, std::string help, std::function<void(bool)> set);
Flag object_flag(std::string names, std::string help, std::function<void(const Json&)> set);

void add_group(std::vector<Flag>& flags, const char* heading, std::vector<Flag> group);

}  // namespace nybble
