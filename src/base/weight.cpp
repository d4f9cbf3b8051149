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

int groups_per_row(const WeightFormat& format, int size_k) {
  if (format.scale_type == ScaleType::none) return 0;
  return format.group_size == 0 ? 1 : ceil_div(size_k, format.group_size);
}

size_t value_bytes_per_row(const WeightFormat& format, int size_k) {
  if (format.element == Element::e2m1 || format.element == Element::u4) return ceil_div(size_k, 2);
  return size_t{format.element == Element::e4m3 ? 1U : 2U} * size_k;
}

size_t scale_bytes_per_row(const WeightFormat& format, int size_k) {
  constexpr size_t kBytes[] = {0, 1, 2, 2, 4};
  return kBytes[static_cast<int>(format.scale_type)] * groups_per_row(format, size_k);
}

size_t zero_bytes_per_row(const WeightFormat& format, int size_k) {
  return format.zero_points ? groups_per_row(format, size_k) : 0;
}

int WeightDesc::size_n() const { return std::accumulate(part_sizes.begin(), part_sizes.end(), 0); }

std::string WeightDesc::key() const {
  std::string parts;
  for (const int size : part_sizes) parts += format_text("{}{}", parts.empty() ? "" : "+", size);
  constexpr std::string_view kScales[] = {"", "", " bf16", " f16", " f32"};
  return format_text("{}{} {}x{}", format_name(format),
                     kScales[static_cast<int>(format.scale_type)], parts, size_k);
}

size_t WeightDesc::stored_bytes() const {
  const size_t all_rows = size_t{1} * experts * size_n();
  return all_rows * (value_bytes_per_row(format, size_k) + scale_bytes_per_row(format, size_k)) +
         all_rows * zero_bytes_per_row(format, size_k) / 2;
}

}  // namespace nybble
