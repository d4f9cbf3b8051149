// Rearranges 4-bit values into rows with even k in the low nibble, at the speed of memory.
// Each writes [rows, cols / 2] bytes. `cols` is a multiple of 32, and nothing need be aligned.
#pragma once

#include <cstdint>
#include <span>

namespace nybble {

// Nibble i of an AWQ word belongs to this one of the word's eight rows.
inline constexpr int kAwqOrder[8] = {0, 2, 4, 6, 1, 3, 5, 7};

// From words [cols, rows / 8].
void unpack_awq(const uint8_t* words, int rows, int cols, uint8_t* out);

// From words [cols / 8, rows]. Unless `order` is empty, column k comes from column order[k].
void unpack_gptq(const uint8_t* words, int rows, int cols, std::span<const int32_t> order,
                 uint8_t* out);

// From rows that are already laid out so. Column k comes from column order[k].
void reorder_columns(const uint8_t* values, int rows, std::span<const int32_t> order, uint8_t* out);

// From bytes [rows / 2, cols] in two's complement, the even row in the low nibble. Adds 8.
void unpack_row_pairs(const uint8_t* bytes, int rows, int cols, uint8_t* out);

}  // namespace nybble
