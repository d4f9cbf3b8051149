#include "checkpoint/slicing.h"

#include <cstring>

#include "base/error.h"
#include "checkpoint/formats/reader.h"

namespace nybble {

bool can_slice(const WeightFormat& format, Slice columns, int size_k) {
  const int multiple = format.element == Element::u4     ? kInt4GroupMultiple
                       : format.element == Element::e2m1 ? kNvfp4Group
                                                         : 8;
  const auto can_cut = [&](int at) { return at % multiple == 0 || at == size_k; };
  if (columns.count == 0 || !can_cut(columns.first) || !can_cut(columns.end())) return false;
  const int group = format.group_size;
  return group == 0 || columns.first % group == 0 ||
         columns.first / group == (columns.end() - 1) / group;
}

void expect_sliceable(const Matrix& matrix, const WeightFormat& format) {
  if (!matrix.columns || can_slice(format, *matrix.columns, matrix.size_k)) return;
  fail(
      "{} is {}, and a rank's inputs {} to {} do not fall on its groups of scales; use a smaller "
      "--tensor-parallel-size",
      matrix.module, format_name(format), matrix.columns->first, matrix.columns->end() - 1);
}

int count_of(std::span<const Slice> runs) {
  int count = 0;
  for (const Slice& run : runs) count += run.count;
  return count;
}

WeightPart slice_matrix(WeightPart whole, const WeightFormat& format, const Matrix& matrix) {
  if (!is_sliced(matrix)) return whole;
  const std::vector<Slice> rows =
      matrix.rows.empty() ? std::vector<Slice>{{0, matrix.loaded_n()}} : matrix.rows;
  const int first = matrix.columns ? matrix.columns->first : 0;
  // A whole row's one scale serves any of its columns.
  const int first_scaled =
      format.group_size == 0 ? 0 : first / format.group_size * format.group_size;
  const bool copies = matrix.columns || rows.size() > 1;
  WeightPart part = whole;
  if (copies) part.owner = nullptr;

  const auto cut = [&](const uint8_t* array, size_t (*bytes_for)(const WeightFormat&, int),
                       int skipped) -> const uint8_t* {
    const size_t pitch = bytes_for(format, matrix.size_k);
    if (pitch == 0) return nullptr;
    if (!copies) return array + rows.front().first * pitch;
    const size_t offset = skipped == 0 ? 0 : bytes_for(format, skipped);
    const size_t kept = bytes_for(format, matrix.loaded_k());
    uint8_t* const start = add_buffer(part, kept * matrix.loaded_n());
    uint8_t* to = start;
    for (const Slice& run : rows) {
      for (int row = run.first; row < run.end(); ++row, to += kept)
        std::memcpy(to, array + row * pitch + offset, kept);
    }
    return start;
  };
  part.values = cut(whole.values, value_bytes_per_row, first);
  part.scales = cut(whole.scales, scale_bytes_per_row, first_scaled);
  part.zeros = cut(whole.zeros, zero_bytes_per_row, first_scaled);
  return part;
}

std::vector<int32_t> slice_sources(std::vector<int32_t> whole, const Matrix& matrix) {
  if (!matrix.columns || whole.empty()) return whole;
  const Slice columns = *matrix.columns;
  std::vector<int32_t> sources;
  for (const int32_t source : std::span(whole).subspan(columns.first, columns.count)) {
    if (source < columns.first || source >= columns.end()) {
      fail(
          "{} has reordered columns (act-order), so its inputs cannot be shared among ranks; use "
          "--tensor-parallel-size 1, or a checkpoint that was quantized without act-order",
          matrix.module);
    }
    sources.push_back(source - columns.first);
  }
  return sources;
}

InputMap slice_input_map(InputMap whole, const Matrix& matrix) {
  if (!matrix.columns) return whole;
  return {slice_sources(std::move(whole.sources), matrix),
          slice_values(std::move(whole.factors), {&*matrix.columns, 1})};
}

std::vector<float> slice_values(std::vector<float> whole, std::span<const Slice> runs) {
  if (runs.empty()) return whole;
  std::vector<float> kept;
  for (const Slice& run : runs)
    kept.insert(kept.end(), whole.begin() + run.first, whole.begin() + run.end());
  return kept;
}

}  // namespace nybble
