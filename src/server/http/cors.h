// What a browser must hear before it lets an allowed page read the server's replies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/http/server.h"

namespace nybble::server {

// In each list, "*" allows all.
struct CorsOptions {
  std::vector<std::string> methods = {"*"};
  std::vector<std::string> headers = {"*"};
  bool credentials = false;
};

// For every response to a `request` that has passed PageAccess, a preflight's included.
HttpHeaders cors_headers(const HttpRequest& request, const CorsOptions& options, bool any_origin);

// Nothing unless `request` is a preflight.
std::optional<HttpResponse> answer_preflight(const HttpRequest& request,
                                             const CorsOptions& options);

}  // namespace nybble::server
