#include "server/api_keys.h"

#include <strings.h>

#include <string_view>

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

bool authorizes(const HttpRequest& request, std::span<const std::string> keys) {
  const std::string_view token = bearer_token(request.authorization);
  bool found = false;
  for (const std::string& key : keys) {
    found |= equal_in_constant_time(token, key);
    found |= equal_in_constant_time(request.api_key, key);
  }
  return found;
}

}  // namespace nybble::server
