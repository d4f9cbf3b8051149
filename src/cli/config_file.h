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
  bool is_null = false;                           // then `text` is empty, as a null item is
};

// In the file's order.
std::vector<ConfigEntry> read_config_file(const std::string& path);

}  // namespace nybble::cli
