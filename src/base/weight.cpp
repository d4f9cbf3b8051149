#include "base/weight.h"

#include <numeric>

#include "base/error.h"
#include "base/numbers.h"

namespace nybble {
namespace {

std::string grouping(const WeightFormat& format) {
  if (format.scale_type == ScaleType::none) return "";
  return format.group_size == 0 ? " by row" : format_text(" by {}", format.group_size);
}

}  // namespace

std::string format_name(const WeightFormat& format) {
  switch (format.element) {
    case Element::e2m1:
      return format_text("{}FP4 W4A{}", format.from_mxfp4 ? "MX" : "NV", format.activation_bits);
    case Element::u4:
      return format_text("INT4 W4A16{}{}", grouping(format),
                         format.zero_points ? " with zero points" : "");
    case Element::e4m3:
      return format_text("FP8 W8A{}{}", format.activation_bits, grouping(format));
    case Element::bf16:
      return "BF16";
    case Element::f16:
      return "FP16";
  }
  return {};
}

int groups_per_row(const WeightFormat& format, int cols) {
  if (format.scale_type == ScaleType::none) return 0;
  return format.group_size == 0 ? 1 : ceil_div(cols, format.group_size);
}

size_t value_bytes_per_row(const WeightFormat& format, int cols) {
  if (format.element == Element::e2m1 || format.element == Element::u4) return ceil_div(cols, 2);
  return size_t{format.element == Element::e4m3 ? 1U : 2U} * cols;
}

size_t scale_bytes_per_row(const WeightFormat& format, int cols) {
  constexpr size_t kBytes[] = {0, 1, 2, 2, 4};
  return kBytes[static_cast<int>(format.scale_type)] * groups_per_row(format, cols);
}

size_t zero_bytes_per_row(const WeightFormat& format, int cols) {
  return format.zero_points ? groups_per_row(format, cols) : 0;
}

int WeightDesc::rows() const { return std::accumulate(part_rows.begin(), part_rows.end(), 0); }

size_t WeightDesc::stored_bytes() const {
  const size_t all_rows = size_t{1} * experts * rows();
  return all_rows * (value_bytes_per_row(format, cols) + scale_bytes_per_row(format, cols)) +
         all_rows * zero_bytes_per_row(format, cols) / 2;
}

}  // namespace nybble
