// The parts of nybble._core, one file each. An Error that leaves one becomes a ValueError.
#pragma once

#include <nanobind/nanobind.h>

#include "base/json.h"

namespace nybble::python {

namespace nb = nanobind;

// Throws TypeError for a value that JSON has no kind for.
Json fields_of(const nb::dict& fields);

void bind_model(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace nybble::python
