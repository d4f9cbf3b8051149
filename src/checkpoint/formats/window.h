// The rows and columns of a matrix that one rank reads. A reader cuts each stored tensor to them
// before it looks at any value, and then works as it would on a smaller matrix.
#pragma once

#include <vector>

#include "base/weight.h"
#include "checkpoint/matrix.h"
#include "checkpoint/safetensors.h"

namespace nybble {

// A tensor as a row-major grid of equal cells, each of which serves some of a matrix.
struct Cells {
  int rows = 1;
  int columns = 1;          // 0 for all
  bool transposed = false;  // The grid has a row for each column of the matrix.
  // Unless transposed, so many matrices may take turns by rows.
  int parts = 1;
  int part = 0;
};

// How many rows and columns a reader can only convert together.
struct Grain {
  int rows = 1;
  int columns = 1;
};

class Window {
 public:
  // Matrix::rows and columns, or all if it has neither, widened to whole grains.
  explicit Window(const Matrix& matrix, Grain grain = {});

  const std::vector<Slice>& rows() const { return rows_; }
  int size_n() const;
  int size_k() const { return columns_.count; }

  // For each run of rows, the cells that serve it. They are copied unless they lie together, and
  // lease_pages keeps either kind alive. Call when the tensor's shape has been checked.
  Tensor cut(const Tensor& tensor, const Cells& cells = {}) const;
  // Takes from what was read all that the grain added.
  WeightPart trim(WeightPart part, const WeightFormat& format) const;

 private:
  const Matrix& matrix_;
  std::vector<Slice> rows_;
  Slice columns_;
};

// The cells of `size` indices each that `indices` touch.
inline Slice cells_of(Slice indices, int size) {
  return {indices.first / size, ceil_div(indices.end(), size) - indices.first / size};
}

}  // namespace nybble
