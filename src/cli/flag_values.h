// Parsers for the values of flags. Each throws an Error of the form "must be X, not 'Y'".
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "cli/command.h"

namespace nybble::cli {

int64_t parse_integer(std::string_view text, int64_t lowest, int64_t highest = kLargestInt);
double parse_number(std::string_view text, double lowest, double highest);
// A positive count as vLLM reads it: 32K is 32768, 32k is 32000, 1.5m is 1500000; also G and T.
int64_t parse_count(std::string_view text, int64_t highest = kLargestInt);
// Such counts, separated by commas.
std::vector<int> parse_counts(std::string_view text);
void require_one_of(std::string_view text, std::initializer_list<std::string_view> choices);
// YAML's words for true and false, in any case. Nothing for other text.
std::optional<bool> read_boolean(std::string_view text);
// Keeps empty parts.
std::vector<std::string> split(std::string_view text, char separator);

// The commonest kinds of flag. `target` must outlive the flag.
Flag text_flag(std::string names, std::string value_name, std::string help, std::string& target);
Flag switch_flag(std::string names, std::string help, bool& target);
Flag json_flag(bool& target);
// A switch that also has the form --no-x. The last of `names` is the long one.
Flag boolean_flag(const std::string& names, std::string help, std::function<void(bool)> set);

// Left out of --help.
Flag hidden(Flag flag);
void add_group(std::vector<Flag>& flags, const char* heading, std::vector<Flag> group);

}  // namespace nybble::cli
