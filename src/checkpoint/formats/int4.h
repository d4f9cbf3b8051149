// What the readers of 4-bit integers share.
#pragma once

#include <cstring>
#include <vector>

#include "checkpoint/formats/reader.h"

namespace nybble {

// The format of `values`, whose scales are [rows, groups], or [groups, rows] if `transposed`.
// The tensors decide the size of a group; the config only settles what they leave open.
WeightFormat describe_int4(const StoredMatrix& matrix, const Tensor& values, const Tensor& scales,
                           bool transposed, bool zero_points);

void expect_words(const Tensor& tensor, const std::vector<int64_t>& shape);  // I32

inline uint32_t word_at(const Tensor& tensor, size_t index) {
  uint32_t word = 0;
  std::memcpy(&word, tensor.bytes.data() + index * sizeof word, sizeof word);
  return word;
}

// Of the tensor that gives each column's group, in a checkpoint that was quantized in order of
// importance.
const char* group_index_name(const StoredMatrix& matrix);

// The columns sorted by group. Empty if they are sorted already, and then the tensor is used.
std::vector<int32_t> column_order(const StoredMatrix& matrix, const WeightFormat& format);

// Sets part.zeros. word_of(block, group) holds those of rows 8 * block on, the first lowest.
template <class WordOf>
void unpack_zeros(int rows, int groups, WeightPart& part, const WordOf& word_of) {
  uint8_t* zeros = add_buffer(part, size_t{1} * round_up(rows, 8) * groups);
  part.zeros = zeros;
  for (int block = 0; block < ceil_div(rows, 8); ++block, zeros += size_t{8} * groups) {
    for (int group = 0; group < groups; ++group) {
      const uint32_t word = word_of(size_t{1} * block, size_t{1} * group);
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) zeros[i * groups + group] = word >> 4 * i & 15;
    }
  }
}

}  // namespace nybble
