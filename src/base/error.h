#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace nybble {

// A failure that the user can act on. Its message names the thing, the value and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An Error that is the fault of one field of a request.
class FieldError : public Error {
 public:
  FieldError(std::string field, const std::string& message)
      : Error(message), field_(std::move(field)) {}
  const std::string& field() const { return field_; }

 private:
  std::string field_;
};

// Throws the FieldError "FIELD COMPLAINT".
[[noreturn]] void reject_field(const std::string& field, std::string_view complaint);

// The start of a text that may be very long, for a message.
std::string abridged(std::string_view text, size_t limit = 80);

std::string format_erased(fmt::string_view pattern, fmt::format_args args);

// fmt::format without the cost of compiling <fmt/format.h> in every file.
template <class... Args>
std::string format_text(fmt::format_string<Args...> pattern, Args&&... args) {
  return format_erased(pattern, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> pattern, Args&&... args) {
  throw Error(format_erased(pattern, fmt::make_format_args(args...)));
}

}  // namespace nybble
