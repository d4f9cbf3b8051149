#pragma once

#include <string_view>

namespace nybble {

std::string_view version();

}  // namespace nybble
