#pragma once

#include <span>
#include <string>
#include <string_view>

namespace nybble::server {

// Whether an Authorization header is "Bearer KEY" for one of `keys`. The time taken depends on the
// header's length and the number of keys, and not on what the keys hold.
bool authorizes(std::string_view header, std::span<const std::string> keys);

}  // namespace nybble::server
