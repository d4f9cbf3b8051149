// Reading the JSON files that sit beside a checkpoint's weights.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>

#include "base/text_file.h"

namespace nybble {

// The JSON object in a file, or an empty one when there is no such file.
nlohmann::json read_optional_object(const std::filesystem::path& path);

// object[key], or null when it is absent or `object` is no object.
const nlohmann::json& member(const nlohmann::json& object, const char* key);

}  // namespace nybble
