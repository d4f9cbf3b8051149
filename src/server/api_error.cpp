#include "server/api_error.h"

#include "server/json.h"

namespace nybble::server {
namespace {

const char* type_of(int status) {
  switch (status) {
    case 401:
      return "AuthenticationError";
    case 403:
      return "PermissionDeniedError";
    case 404:
      return "NotFoundError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return status < 500 ? "BadRequestError" : "InternalServerError";
  }
}

const char* anthropic_type_of(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

const ApiError kMemoryError(503, "the server is out of memory; try again shortly, or ask for less");

}  // namespace

const ApiError& memory_error() { return kMemoryError; }

ApiError stopping_error() { return {503, "the server is stopping"}; }

std::string error_body(const ApiError& error) {
  return format_text(R"({{"error":{{"message":{},"type":"{}","param":{},"code":{}}}}})",
                     json_string(error.what()), type_of(error.status()),
                     error.param().empty() ? "null" : json_string(error.param()), error.status());
}

std::string anthropic_error_body(const ApiError& error) {
  return format_text(R"({{"type":"error","error":{{"type":"{}","message":{}}}}})",
                     anthropic_type_of(error.status()), json_string(error.what()));
}

HttpResponse error_response(const ApiError& error, ErrorFormat format) {
  HttpResponse response = json_response(format(error));
  response.status = error.status();
  if (error.status() == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status() == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

HttpResponse json_response(std::string body) {
  return {.headers = {{"Content-Type", "application/json"}}, .body = std::move(body)};
}

}  // namespace nybble::server
