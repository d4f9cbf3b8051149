#pragma once

#include <string>
#include <utility>

#include "base/error.h"
#include "server/http.h"

namespace nybble::server {

// An Error with its HTTP status, and the request's field at fault if there is one.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string param = {})
      : Error(message), status_(status), param_(std::move(param)) {}

  int status() const { return status_; }
  const std::string& param() const { return param_; }

 private:
  int status_;
  std::string param_;
};

ApiError stopping_error();
// For a failed allocation. It makes none itself.
const ApiError& memory_error();

// {"error": {"message", "type", "param", "code"}}
std::string error_body(const ApiError& error);
// {"type": "error", "error": {"type", "message"}}
std::string anthropic_error_body(const ApiError& error);
using ErrorFormat = std::string (*)(const ApiError& error);

HttpResponse error_response(const ApiError& error, ErrorFormat format = error_body);
HttpResponse json_response(std::string body);

}  // namespace nybble::server
