#include "base/error.h"

#include <fmt/format.h>

namespace nybble {

std::string format_erased(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

}  // namespace nybble
