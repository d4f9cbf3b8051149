#include "server/http/cors.h"

#include <strings.h>

#include <algorithm>

#include "base/blanks.h"
#include "server/http/errors.h"

namespace nybble::server {
namespace {

// Browsers ask about these only for unusual values, such as a JSON content type.
const std::vector<std::string> kOrdinaryHeaders = {"accept", "accept-language", "content-language",
                                                   "content-type"};

bool allows(const std::vector<std::string>& list, const std::string& item) {
  return std::any_of(list.begin(), list.end(), [&](const std::string& allowed) {
    return allowed == "*" || strcasecmp(allowed.c_str(), item.c_str()) == 0;
  });
}

HttpResponse refusal(const char* flag, const std::string& item) {
  return error_response({400, format_text("{} does not list {}", flag, abridged(item))});
}

}  // namespace

HttpHeaders cors_headers(const HttpRequest& request, const CorsOptions& options, bool any_origin) {
  if (request.origin.empty()) return {};
  HttpHeaders headers = {{"Vary", "Origin"}};
  // With credentials, a browser takes no wildcard.
  const bool wildcard = any_origin && !options.credentials;
  headers.emplace_back("Access-Control-Allow-Origin", wildcard ? "*" : request.origin);
  headers.emplace_back("Access-Control-Expose-Headers", "Retry-After");
  if (options.credentials) headers.emplace_back("Access-Control-Allow-Credentials", "true");
  return headers;
}

std::optional<HttpResponse> answer_preflight(const HttpRequest& request,
                                             const CorsOptions& options) {
  const std::string& method = request.preflight_method;
  if (request.method != "OPTIONS" || request.origin.empty() || method.empty()) return std::nullopt;
  if (!allows(options.methods, method)) return refusal("--allowed-methods", method);
  for (const std::string& listed : split(request.preflight_headers, ',')) {
    const std::string name(trimmed(listed));
    if (!name.empty() && !allows(kOrdinaryHeaders, name) && !allows(options.headers, name)) {
      return refusal("--allowed-headers", name);
    }
  }
  HttpResponse response{
      .headers = {{"Access-Control-Allow-Methods", method}, {"Access-Control-Max-Age", "600"}}};
  // They are named, because a wildcard would not cover Authorization.
  if (!request.preflight_headers.empty()) {
    response.headers.emplace_back("Access-Control-Allow-Headers", request.preflight_headers);
  }
  return response;
}

}  // namespace nybble::server
