#pragma once

#include <fmt/base.h>

#include <stdexcept>
#include <string>

namespace nybble {

// A failure that the user can act on. Its message names the thing, the value and the remedy.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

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
