#include "base/version.h"

std::string_view nybble::version() { return NYBBLE_VERSION; }
