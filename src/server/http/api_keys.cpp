#include "server/http/api_keys.h"

#include <strings.h>

#include <algorithm>
#include <cctype>
#include <string_view>

#include "base/blanks.h"
#include "base/error.h"

namespace nybble::server {
namespace {

bool equal_in_constant_time(std::string_view given, std::string_view key) {
  if (key.empty()) return false;
  volatile size_t difference = given.size() ^ key.size();  // Volatile forbids an early exit.
  for (size_t index = 0; index < given.size(); ++index) {
    difference = difference | static_cast<unsigned char>(given[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view header) {
  constexpr std::string_view kScheme = "Bearer ";
  const bool bearer = header.size() >= kScheme.size() &&
                      strncasecmp(header.data(), kScheme.data(), kScheme.size()) == 0;
  return bearer ? header.substr(kScheme.size()) : std::string_view();
}

}  // namespace

std::string checked_key(const std::string& given) {
  std::string key(trimmed(given));
  if (key.empty()) fail("must not be empty; give a key, or leave it out to let every client in");
  if (std::ranges::any_of(key, [](unsigned char byte) { return std::iscntrl(byte) != 0; })) {
    fail("must be one line without control characters; give several keys as a list");
  }
  return key;
}

std::optional<size_t> find_key(const HttpRequest& request, std::span<const std::string> keys) {
  std::optional<size_t> found;
  for (const std::string_view given :
       {std::string_view(request.api_key), bearer_token(request.authorization)}) {
    for (size_t index = 0; index < keys.size(); ++index) {
      if (equal_in_constant_time(given, keys[index])) found = index;
    }
  }
  return found;
}

}  // namespace nybble::server
