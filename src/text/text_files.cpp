#include "text/text_files.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"

namespace nybble {

nlohmann::json read_optional_object(const std::filesystem::path& path) {
  if (!exists_unless_broken(path)) return nlohmann::json::object();
  return parse_shallow_object(read_text_file(path), path.string());
}

const nlohmann::json& member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json null;
  const auto found = object.find(key);
  return found != object.end() ? *found : null;
}

}  // namespace nybble
