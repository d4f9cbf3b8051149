// Cuts one rank's part out of a matrix or a vector.
#pragma once

#include <span>
#include <vector>

#include "base/weight.h"
#include "checkpoint/checkpoint.h"

namespace nybble {

// Whether those columns make a matrix of the same format: they start a group of scales or lie
// within one, and kernels can read their width.
bool can_slice(const WeightFormat& format, Slice columns, int size_k);
// Throws, naming the matrix, if its columns cannot be sliced as it asks.
void expect_sliceable(const Matrix& matrix, const WeightFormat& format);

inline bool is_sliced(const Matrix& matrix) { return !matrix.rows.empty() || matrix.columns; }
int count_of(std::span<const Slice> runs);

// Matrix::rows and columns of `whole`. One run of whole rows is not copied.
WeightPart slice_matrix(WeightPart whole, const WeightFormat& format, const Matrix& matrix);
// For Matrix::columns, counted from the first of them. These throw if those columns take their
// input from others.
std::vector<int32_t> slice_sources(std::vector<int32_t> whole, const Matrix& matrix);
InputMap slice_input_map(InputMap whole, const Matrix& matrix);
// With no runs, all of them.
std::vector<float> slice_values(std::vector<float> whole, std::span<const Slice> runs);

}  // namespace nybble
