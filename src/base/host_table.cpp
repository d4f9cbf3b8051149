#include "base/host_table.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>

#include "base/host.h"
#include "base/parallel.h"

namespace nybble {
namespace {

// Starting a thread takes about as long as reading so many rows that no cache holds.
constexpr size_t kRowsPerTask = 1024;
constexpr int kMaxGatherThreads = 16;
constexpr size_t kRowsAhead = 8;

void convert_row(const HostTable& table, const uint8_t* row, Bf16* out) {
  if (table.element == Element::bf16 && table.scale == 1) {
    std::memcpy(out, row, table.row_bytes());
    return;
  }
  if (table.element == Element::e4m3) {
    for (int i = 0; i < table.width; ++i) out[i] = to_bf16(e4m3_to_float(row[i]) * table.scale);
    return;
  }
  for (int i = 0; i < table.width; ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, row + i * sizeof bits, sizeof bits);
    const float value = table.element == Element::f16 ? f16_to_float(bits) : to_float(Bf16{bits});
    out[i] = to_bf16(value * table.scale);
  }
}

void gather_in_turn(const HostTable& table, std::span<const int32_t> indices, Bf16* out) {
  for (size_t i = 0; i < indices.size(); ++i) {
    if (i + kRowsAhead < indices.size()) __builtin_prefetch(table.row(indices[i + kRowsAhead]));
    convert_row(table, table.row(indices[i]), out + i * table.width);
  }
}

// The disk then reads the missing pages at once, and not fault after fault.
void ask_for_pages(const HostTable& table, std::span<const int32_t> indices) {
  static const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const int32_t index : indices) {
    const uint8_t* row = table.row(index);
    const size_t before = reinterpret_cast<uintptr_t>(row) % page_bytes;
    madvise(const_cast<uint8_t*>(row - before), before + table.row_bytes(), MADV_WILLNEED);
  }
}

}  // namespace

const uint8_t* HostTable::row(int64_t index) const {
  const auto shard = std::ranges::upper_bound(shards, index, {}, &Shard::end_row);
  return shard->data + (index - (shard == shards.begin() ? 0 : shard[-1].end_row)) * row_bytes();
}

void HostTable::gather(std::span<const int32_t> indices, Bf16* out) const noexcept {
  if (indices.size() <= kRowsPerTask) {
    if (is_mapped) ask_for_pages(*this, indices);
    return gather_in_turn(*this, indices, out);
  }
  const auto task = [&](size_t number) {
    const size_t first = number * kRowsPerTask;
    gather_in_turn(*this, indices.subspan(first, std::min(kRowsPerTask, indices.size() - first)),
                   out + first * width);
  };
  try {
    static const int threads = std::min(usable_cores(), kMaxGatherThreads);
    run_in_parallel(ceil_div(indices.size(), kRowsPerTask), threads, task);
  } catch (const std::exception&) {  // No thread could be started.
    gather_in_turn(*this, indices, out);
  }
}

}  // namespace nybble
