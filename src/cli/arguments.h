// What vLLM's command line allows beyond an ordinary one.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "cli/command.h"

namespace nybble::cli {

// The name that messages use: the first long one, or else the positional one.
std::string main_name(const Flag& flag);

// "did you mean NEAREST?", or "see --help" if none of `known` is near.
std::string suggestion(const std::string& name, const std::vector<std::string>& known);

// Returns a command's arguments with each flag under a long name. Reads _ as -, short names of
// several letters, and --flag.key=value. Throws for an unknown flag, naming the nearest known one.
std::vector<std::string> plain_arguments(std::span<const std::string> arguments,
                                         const std::vector<Flag>& flags);

// Sets the flags that `arguments` give, and those of any --config file. Throws if it cannot.
void parse_flags(std::vector<Flag> flags, std::span<const std::string> arguments);

// Sets the flags that a YAML file lists, but for those whose main name is in `given`.
void apply_config_file(const std::string& path, const std::vector<Flag>& flags,
                       const std::set<std::string>& given);

}  // namespace nybble::cli
