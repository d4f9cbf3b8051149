#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "server/http/server.h"

namespace nybble::server {

// `given` without the blanks around it. Throws if it is empty, or if no header could carry it.
std::string checked_key(const std::string& given);

// Which of `keys` the request has, as a bearer token or else in X-Api-Key. The time taken depends
// on the headers' lengths and the number of keys, and not on what the keys hold.
std::optional<size_t> find_key(const HttpRequest& request, std::span<const std::string> keys);

}  // namespace nybble::server
