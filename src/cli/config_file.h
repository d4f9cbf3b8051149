// Reads the YAML file that --config names.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace nybble::cli {

struct ConfigEntry {
  std::string key;
  size_t line = 0;
  std::string text;  // a scalar as it is written, or the JSON of a list or a mapping
  std::optional<std::vector<std::string>> items;  // of a list, likewise
};

// In the file's order, without the keys whose value is null.
std::vector<ConfigEntry> read_config_file(const std::string& path);

}  // namespace nybble::cli
