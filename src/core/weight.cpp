#include "core/weight.h"

#include <numeric>

#include "core/error.h"
#include "core/numbers.h"

namespace nybble {

std::string format_name(const WeightFormat& format) {
  switch (format.element) {
    case Element::e2m1:
      return format_text("NVFP4 W4A{}", format.activation_bits);
    case Element::e4m3:
      return format_text("FP8 W8A{}", format.activation_bits);
    case Element::bf16:
      return "BF16";
    case Element::f16:
      return "FP16";
  }
  return {};
}

size_t value_bytes_per_row(const WeightFormat& format, int cols) {
  if (format.element == Element::e2m1) return ceil_div(cols, 2);
  return size_t{format.element == Element::e4m3 ? 1U : 2U} * cols;
}

size_t scale_bytes_per_row(const WeightFormat& format, int cols) {
  return format.scale_type == ScaleType::none ? 0 : ceil_div(cols, format.group_size);
}

int WeightDesc::rows() const { return std::accumulate(part_rows.begin(), part_rows.end(), 0); }

size_t WeightDesc::stored_bytes() const {
  return rows() * (value_bytes_per_row(format, cols) + scale_bytes_per_row(format, cols));
}

}  // namespace nybble
