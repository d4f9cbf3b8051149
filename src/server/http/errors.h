#pragma once

#include <string>
#include <utility>

#include "base/json.h"
#include "server/http/server.h"

namespace nybble::server {

// An Error with its HTTP status, and the request's field at fault if there is one.
class ApiError : public FieldError {
 public:
  ApiError(int status, const std::string& message, std::string field = {})
      : FieldError(std::move(field), message), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

ApiError stopping_error();
// For a failed allocation. It makes none itself.
const ApiError& memory_error();

// {"error": {"message", "type", "param", "code"}}
Json error_body(const ApiError& error);
// {"type": "error", "error": {"type", "message"}}
Json anthropic_error_body(const ApiError& error);
using ErrorFormat = Json (*)(const ApiError& error);

HttpResponse error_response(const ApiError& error, ErrorFormat format = error_body);
HttpResponse json_response(std::string body);

}  // namespace nybble::server
