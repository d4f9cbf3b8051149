// Which web pages a browser lets call the server.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/http.h"

namespace nybble::server {

// In each list, "*" allows all.
struct CorsOptions {
  std::vector<std::string> origins = {"*"};
  std::vector<std::string> methods = {"*"};
  std::vector<std::string> headers = {"*"};
  bool credentials = false;
};

// For every response to `request`, a preflight's included.
HttpHeaders cors_headers(const HttpRequest& request, const CorsOptions& options);

// Nothing unless `request` is a preflight.
std::optional<HttpResponse> answer_preflight(const HttpRequest& request,
                                             const CorsOptions& options);

}  // namespace nybble::server
