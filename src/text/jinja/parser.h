#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace nybble::jinja {

// `source` is valid UTF-8. `line` follows the work, so that it says where an Error arose.
Block parse(std::string_view source, int& line);

}  // namespace nybble::jinja
