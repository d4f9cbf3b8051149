#include "server/api_keys.h"

#include <strings.h>

#include <algorithm>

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

}  // namespace

bool authorizes(std::string_view header, std::span<const std::string> keys) {
  constexpr std::string_view kScheme = "Bearer ";
  if (header.size() < kScheme.size() ||
      strncasecmp(header.data(), kScheme.data(), kScheme.size()) != 0) {
    return false;
  }
  header.remove_prefix(kScheme.size());
  return std::count_if(keys.begin(), keys.end(), [&](const std::string& key) {
           return equal_in_constant_time(header, key);
         }) > 0;
}

}  // namespace nybble::server
