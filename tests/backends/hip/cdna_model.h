// An AMD card in software.
#pragma once

#include <memory>
#include <string_view>

#include "backends/backend.h"

namespace nybble::gpu::cdna {

// How the matrix units behave.
struct MatrixUnits {
  bool flush_subnormals = false;  // in BF16 inputs and in sums, as gfx90a does
  bool has_fp8 = false;
};
inline MatrixUnits matrix_units;

// `card` is mi250 or mi300x. Sets matrix_units to that card's.
std::unique_ptr<Backend> open_model(std::string_view card);

}  // namespace nybble::gpu::cdna
