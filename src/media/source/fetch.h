#pragma once

#include "media/source/url.h"

namespace nybble {

// The body behind an http: or https: URL. The rules apply again at each redirect.
std::string fetch_url(std::string url, const UrlRules& rules, const std::stop_token& stop);

}  // namespace nybble
