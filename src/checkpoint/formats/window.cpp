#include "checkpoint/formats/window.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "checkpoint/formats/reader.h"
#include "checkpoint/slicing.h"

namespace nybble {
namespace {

// Some of the indices along one side of a grid.
struct Axis {
  std::vector<Slice> runs;
  size_t size;

  size_t count() const { return count_of(runs); }
  bool is_whole() const { return runs.size() == 1 && count() == size; }
  size_t at(size_t kept) const {
    auto run = runs.begin();
    for (; kept >= static_cast<size_t>(run->count); ++run) kept -= run->count;
    return run->first + kept;
  }
};

Axis axis_of(std::vector<Slice> runs, int size, int cell) {
  if (cell == 0) cell = std::max(size, 1);
  for (Slice& run : runs) run = cells_of(run, cell);
  return {std::move(runs), static_cast<size_t>(ceil_div(size, cell))};
}

std::vector<Slice> wanted_rows(const Matrix& matrix) {
  if (!matrix.rows.empty()) return matrix.rows;
  return {{0, matrix.columns ? matrix.loaded_n() : matrix.size_n}};
}

Slice widened(Slice run, int grain, int size) {
  const Slice whole = cells_of(run, grain).times(grain);
  return {whole.first, std::min(whole.end(), size) - whole.first};
}

// Sorted and joined, so that only the last can end in a short grain.
std::vector<Slice> widened(std::vector<Slice> runs, int grain, int size) {
  if (grain == 1) return runs;
  std::ranges::sort(runs, {}, &Slice::first);
  std::vector<Slice> joined;
  for (const Slice& run : runs) {
    const Slice wide = widened(run, grain, size);
    if (joined.empty() || joined.back().end() < wide.first) joined.push_back(wide);
    joined.back().count = std::max(joined.back().end(), wide.end()) - joined.back().first;
  }
  return joined;
}

// Drops the pages of the grid's rows that it has read.
void copy_cells(const Tensor& tensor, const Axis& outer, const Axis& inner, uint8_t* to) {
  const size_t pitch = tensor.bytes.size() / outer.size;
  const size_t cell_bytes = pitch / inner.size;
  for (const Slice& rows : outer.runs) {
    const Bytes source = tensor.bytes.subspan(rows.first * pitch, rows.count * pitch);
    for (size_t row = 0; row < source.size(); row += pitch) {
      for (const Slice& run : inner.runs) {
        std::memcpy(to, &source[row + run.first * cell_bytes], run.count * cell_bytes);
        to += run.count * cell_bytes;
      }
    }
    if (tensor.file != nullptr) tensor.file->drop_pages(source);
  }
}

}  // namespace

Window::Window(const Matrix& matrix, Grain grain)
    : matrix_(matrix),
      rows_(widened(wanted_rows(matrix), grain.rows, matrix.size_n)),
      columns_(widened(matrix.columns.value_or(Slice{0, matrix.size_k}), grain.columns,
                       matrix.size_k)) {}

int Window::size_n() const { return count_of(rows_); }

Tensor Window::cut(const Tensor& tensor, const Cells& cells) const {
  Axis outer = axis_of(rows_, matrix_.size_n, cells.rows);
  Axis inner = axis_of({columns_}, matrix_.size_k, cells.columns);
  inner.runs.front().first += cells.part * static_cast<int>(inner.size);
  inner.size *= cells.parts;
  if (cells.transposed) std::swap(outer, inner);
  if (outer.is_whole() && inner.is_whole()) return tensor;

  const size_t elements =
      std::accumulate(tensor.shape.begin(), tensor.shape.end(), size_t{1}, std::multiplies<>());
  const size_t cell = elements / outer.size / inner.size;
  const size_t width = inner.count() * cell;
  const size_t row_bytes = width * (tensor.bytes.size() / elements);
  Tensor kept = tensor;
  kept.shape = {static_cast<int64_t>(outer.count()), static_cast<int64_t>(width)};
  kept.stored_index = [=](size_t index) {
    return (outer.at(index / width) * inner.size + inner.at(index % width / cell)) * cell +
           index % cell;
  };
  const size_t bytes = outer.count() * row_bytes;
  if (outer.runs.size() == 1 && inner.is_whole()) {
    kept.bytes = tensor.bytes.subspan(outer.runs.front().first * row_bytes, bytes);
    return kept;
  }
  WeightPart keeper;
  uint8_t* copy = add_buffer(keeper, bytes);
  copy_cells(tensor, outer, inner, copy);
  kept.bytes = {copy, bytes};
  kept.file = nullptr;
  kept.copy = keeper.owner;
  return kept;
}

WeightPart Window::trim(WeightPart part, const WeightFormat& format) const {
  Matrix read{.size_n = size_n(), .size_k = size_k()};
  if (const std::vector<Slice> wanted = wanted_rows(matrix_); wanted != rows_) {
    for (const Slice& run : wanted) {
      int before = 0;
      for (const Slice& wide : rows_) before += std::clamp(run.first - wide.first, 0, wide.count);
      read.rows.push_back({before, run.count});
    }
  }
  if (matrix_.columns && *matrix_.columns != columns_)
    read.columns = matrix_.columns->times(1, -columns_.first);
  return slice_matrix(std::move(part), format, read);
}

}  // namespace nybble
