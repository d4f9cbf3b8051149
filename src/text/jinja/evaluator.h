#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace nybble::jinja {

// Runs a template. Of two variables with one name, the later wins.
// `line` follows the work, so that it says where an Error arose.
MarkedText render(const Block& statements, const Entries& variables, int& line);

}  // namespace nybble::jinja
