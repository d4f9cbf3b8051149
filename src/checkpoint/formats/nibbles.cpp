#include "checkpoint/formats/nibbles.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace nybble {
namespace {

// A word holds eight columns of one row.
using Words = uint32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr size_t kWordBytes = 4;

// A tile fits the first-level cache, and its sides make whole cache lines in source and result.
constexpr int kTileRows = 256;
constexpr int kTileWords = 16;
using Line = std::array<Words, kTileRows / kLanes>;  // one word of each of a tile's rows

// Lanes from `available` on are zero.
Words load(const uint8_t* words, size_t index, int available) {
  Words loaded{};
  if (available >= kLanes) [[likely]] {
    std::memcpy(&loaded, words + index * kWordBytes, sizeof loaded);
    return loaded;
  }
  Words tail{};
  std::memcpy(&tail, words + index * kWordBytes, available * kWordBytes);
  return tail;
}

inline std::array<Words, kLanes> transposed(Words a, Words b, Words c, Words d) {
  const Words ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
  const Words cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
  const Words ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const Words cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  return {__builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5),
          __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7),
          __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5),
          __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7)};
}

// In each lane, nibble j of eight[i] changes places with nibble i of eight[j].
inline void transpose_nibbles(std::array<Words, 8>& eight) {
  constexpr uint32_t kLowHalves[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma GCC unroll 3
  for (int level = 0; level < 3; ++level) {
    const int step = 1 << level;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if ((i & step) != 0) continue;
      const Words swapped = ((eight[i] >> 4 * step) ^ eight[i + step]) & kLowHalves[level];
      eight[i + step] ^= swapped;
      eight[i] ^= swapped << 4 * step;
    }
  }
}

// fill(line, word, first, count) gives that word of `count` rows from row `first` on.
template <class Fill>
void write_by_tiles(int rows, int cols, uint8_t* out, const Fill& fill) {
  const size_t row_bytes = cols / 2;
  std::array<Line, kTileWords> tile{};
  for (int first = 0; first < rows; first += kTileRows) {
    const int count = std::min(kTileRows, rows - first);
    for (int word = 0; word < cols / 8; word += kTileWords) {
      const int words = std::min(kTileWords, cols / 8 - word);
      for (int i = 0; i < words; ++i) fill(tile[i], word + i, first, count);
      for (int row = 0; row < count; row += kLanes) {
        uint8_t* start = out + (first + row) * row_bytes + word * kWordBytes;
        const int at = row / kLanes;
        for (int i = 0; i < words; i += kLanes) {
          const auto four =
              transposed(tile[i][at], tile[i + 1][at], tile[i + 2][at], tile[i + 3][at]);
#pragma GCC unroll 4
          for (int lane = 0; lane < kLanes; ++lane) {
            if (row + lane >= count) break;
            std::memcpy(start + lane * row_bytes + i * kWordBytes, &four[lane], sizeof(Words));
          }
        }
      }
    }
  }
}

// Sets `line` to the word that has columns sources[0] to sources[7], from words [cols / 8, stride].
void gather_columns(const uint8_t* words, size_t stride, const int32_t* sources, int count,
                    Line& line) {
  std::array<size_t, 8> starts{};
  std::array<int, 8> shifts{};
  for (int i = 0; i < 8; ++i) {
    starts[i] = sources[i] / 8 * stride;
    shifts[i] = sources[i] % 8 * 4;
  }
  const auto gather = [&](int row, int available) __attribute__((always_inline)) {
    Words gathered{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      gathered |= (load(words, starts[i] + row, available) >> shifts[i] & 15) << 4 * i;
    }
    line[row / kLanes] = gathered;
  };
  int row = 0;
  for (; row + kLanes <= count; row += kLanes) gather(row, kLanes);
  if (row < count) gather(row, count - row);
}

// The low nibbles of eight bytes.
uint32_t pack_low_nibbles(uint64_t bytes) {
  bytes &= 0x0F0F0F0F0F0F0F0F;
  bytes = (bytes | bytes >> 4) & 0x00FF00FF00FF00FF;
  bytes = (bytes | bytes >> 8) & 0x0000FFFF0000FFFF;
  return static_cast<uint32_t>(bytes | bytes >> 16);
}

}  // namespace

void unpack_awq(const uint8_t* words, int rows, int cols, uint8_t* out) {
  const size_t stride = rows / 8;
  write_by_tiles(rows, cols, out, [&](Line& line, int word, int first, int count) {
    for (int row = 0; row < count; row += 8 * kLanes) {
      std::array<Words, 8> eight{};
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const size_t index = (8 * word + i) * stride + (first + row) / 8;
        eight[i] = load(words, index, (count - row) / 8);
        // The hardware does not follow so long a stride.
        if (8 * (word + 3) <= cols) __builtin_prefetch(words + (index + 16 * stride) * kWordBytes);
      }
      transpose_nibbles(eight);  // Lane j of eight[i] is now of row 8 * j + kAwqOrder[i].
      const auto low = transposed(eight[0], eight[4], eight[1], eight[5]);
      const auto high = transposed(eight[2], eight[6], eight[3], eight[7]);
#pragma GCC unroll 4
      for (int lane = 0; lane < kLanes; ++lane) {
        line[row / kLanes + 2 * lane] = low[lane];
        line[row / kLanes + 2 * lane + 1] = high[lane];
      }
    }
  });
}

void unpack_gptq(const uint8_t* words, int rows, int cols, std::span<const int32_t> order,
                 uint8_t* out) {
  write_by_tiles(rows, cols, out, [&](Line& line, size_t word, int first, int count) {
    const uint8_t* start = words + first * kWordBytes;
    if (order.empty()) {
      std::memcpy(line.data(), start + word * rows * kWordBytes, count * kWordBytes);
    } else {
      gather_columns(start, rows, &order[8 * word], count, line);
    }
  });
}

// A strip of rows at a time is turned into GPTQ's layout, in which columns move many rows at once.
void reorder_columns(const uint8_t* values, int rows, std::span<const int32_t> order,
                     uint8_t* out) {
  constexpr int kStripRows = 64;
  const int cols = static_cast<int>(order.size());
  const size_t row_bytes = cols / 2;
  std::vector<uint32_t> strip(size_t{kStripRows} * cols / 8);
  for (int first = 0; first < rows; first += kStripRows) {
    const int count = std::min(kStripRows, rows - first);
    for (int word = 0; word < cols / 8; ++word) {
      const uint8_t* column = values + first * row_bytes + word * kWordBytes;
      for (int row = 0; row < count; ++row) {
        std::memcpy(&strip[word * count + row], column + row * row_bytes, kWordBytes);
      }
    }
    unpack_gptq(reinterpret_cast<const uint8_t*>(strip.data()), count, cols, order,
                out + first * row_bytes);
  }
}

void unpack_row_pairs(const uint8_t* bytes, int rows, int cols, uint8_t* out) {
  for (int row = 0; row < rows; ++row) {
    const uint8_t* pair = bytes + size_t{1} * (row / 2) * cols;
    for (int k = 0; k < cols; k += 8, out += kWordBytes) {
      uint64_t eight = 0;
      std::memcpy(&eight, pair + k, sizeof eight);
      const uint32_t word = pack_low_nibbles(eight >> row % 2 * 4) ^ 0x88888888;
      std::memcpy(out, &word, sizeof word);
    }
  }
}

}  // namespace nybble
