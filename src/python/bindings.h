// The parts of nybble._core, one file each. An Error that leaves one becomes a ValueError.
#pragma once

#include <nanobind/nanobind.h>

namespace nybble::python {

namespace nb = nanobind;

void bind_model(nb::module_& module);
void bind_ops(nb::module_& module);

}  // namespace nybble::python
