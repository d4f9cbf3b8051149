// Which web pages may use the server, and the CORS headers that let them read its replies. A
// browser lets any page send requests, and says whose they are in Host and Origin.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/errors.h"
#include "server/http/server.h"

namespace nybble::server {

// Who passes besides this machine's own names, pages and apps. In a name, * stands for any text.
struct PageAccessOptions {
  std::vector<std::string> hosts;
  std::vector<std::string> origins;
  bool checks_host = true;  // false where clients reach the server by names that it cannot know
  // For CORS. In each list, "*" allows all.
  std::vector<std::string> methods = {"*"};
  std::vector<std::string> headers = {"*"};
  bool credentials = false;
};

// Both throw for an entry that nothing could match.
void check_host_pattern(const std::string& pattern);
void check_origin_pattern(const std::string& pattern);

// Every method may be called from any thread.
class PageAccess {
 public:
  explicit PageAccess(PageAccessOptions options);

  // A 403, unless the request passes.
  std::optional<ApiError> refusal(const HttpRequest& request) const;
  // For every response, a refusal's and a preflight's included.
  HttpHeaders cors_headers(const HttpRequest& request) const;
  // Nothing unless `request` is a preflight.
  std::optional<HttpResponse> answer_preflight(const HttpRequest& request) const;

 private:
  bool allows_any_origin() const;
  bool knows_host(std::string_view host) const;
  bool allows_origin(const HttpRequest& request) const;

  PageAccessOptions options_;
};

}  // namespace nybble::server
