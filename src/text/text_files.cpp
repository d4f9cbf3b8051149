#include "text/text_files.h"

#include <nlohmann/json.hpp>

#include <fstream>

#include "checkpoint/files.h"
#include "checkpoint/json.h"
#include "core/error.h"

namespace nybble {
namespace {

constexpr uintmax_t kMaxFileBytes = 512 << 20;

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(path, error);
  if (error) fail("cannot read {}: {}", path.string(), error.message());
  if (size > kMaxFileBytes) {
    fail("{} has {} bytes, over the limit of {}", path.string(), size, kMaxFileBytes);
  }
  std::string text(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text))) {
    fail("cannot read {}; check its permissions", path.string());
  }
  refuse_lfs_pointer(text, path.string());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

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
