// A table that is too large for a device, whose rows the host reads where they lie. As a rule that
// is a mapped file, so the page cache holds as much of it as there is room for.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "base/weight.h"

namespace nybble {

struct HostTable {
  struct Shard {
    int64_t end_row;      // its rows follow those of the shard before it
    const uint8_t* data;  // possibly unaligned
  };
  std::vector<Shard> shards;
  int width = 0;
  Element element = Element::bf16;  // or f16, or e4m3
  float scale = 1;
  bool is_mapped = false;
  std::shared_ptr<const void> owner;  // of the shards' memory

  int64_t rows() const { return shards.back().end_row; }
  size_t row_bytes() const { return width * (element == Element::e4m3 ? 1 : sizeof(Bf16)); }
  const uint8_t* row(int64_t index) const;

  // Writes those rows times the scale, one after another. A long list is shared among threads.
  void gather(std::span<const int32_t> indices, Bf16* out) const noexcept;
};

}  // namespace nybble
