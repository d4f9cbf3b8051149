// Sets flags from a command line, a --config file or Python's keywords, as vLLM reads them: _ is -,
// the start of a long name stands for it, and --flag.key=value sets a member of an object.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "options/flags.h"

namespace nybble {

// A flag by its name, with or without the dashes.
struct Keyword {
  std::string name;
  Json value;
  size_t line = 0;  // in its file
};

// Lists --config in a command's help. set_flags() adds it by itself.
Flag config_flag();

// The arguments win over the keywords, and both over a --config file. Throws for an unknown flag,
// naming the nearest known one. Returns false, and sets nothing, if the arguments ask for help.
bool set_flags(std::vector<Flag> flags, std::span<const std::string> arguments,
               std::span<const Keyword> keywords = {});

// The YAML file's, in its order.
std::vector<Keyword> read_config_file(const std::string& path);

// "did you mean NEAREST?", or "see --help" if none of `known` is near.
std::string suggestion(const std::string& name, const std::vector<std::string>& known);

}  // namespace nybble
