#pragma once

#include <span>
#include <string>

#include "server/http.h"

namespace nybble::server {

// Whether the request has one of `keys`, as a bearer token or in X-Api-Key. The time taken depends
// on the headers' lengths and the number of keys, and not on what the keys hold.
bool authorizes(const HttpRequest& request, std::span<const std::string> keys);

}  // namespace nybble::server
