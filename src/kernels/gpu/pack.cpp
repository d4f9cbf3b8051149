#include "kernels/gpu/pack.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "base/error.h"

namespace nybble::gpu {
namespace {

struct SourceRow {
  const WeightPart* part;  // null for padding
  int row;
};

SourceRow source_of(const HostWeight& weight, int packed_row) {
  const WeightDesc& desc = weight.desc;
  const int expert_rows = count_row_tiles(desc) * kTileRows;
  const WeightPart* parts = &weight.parts[packed_row / expert_rows * desc.part_sizes.size()];
  packed_row %= expert_rows;
  if (desc.interleaved) {
    const int row = packed_row / kMmaRows * 8 + packed_row % 8;
    return {row < desc.part_sizes[0] ? &parts[packed_row % kMmaRows / 8] : nullptr, row};
  }
  for (size_t part = 0; part < desc.part_sizes.size(); ++part) {
    if (packed_row < desc.part_sizes[part]) return {&parts[part], packed_row};
    packed_row -= desc.part_sizes[part];
  }
  return {nullptr, 0};
}

void gather_rows(const HostWeight& weight, const WeightChunk& chunk, int begin, int end,
                 uint8_t* staging) {
  const WeightFormat& format = weight.desc.format;
  for (int row = begin; row < end; ++row) {
    const SourceRow source = source_of(weight, chunk.first_row + row);
    const auto gather = [&](size_t offset, size_t pitch, const uint8_t* WeightPart::*array) {
      uint8_t* staged = staging + offset + row * pitch;
      if (source.part == nullptr) {
        std::memset(staged, 0, pitch);
      } else if (pitch != 0) {
        std::memcpy(staged, source.part->*array + source.row * pitch, pitch);
      }
    };
    gather(chunk.values_offset(), chunk.value_pitch, &WeightPart::values);
    gather(chunk.scales_offset(), chunk.scale_pitch, &WeightPart::scales);
    gather(chunk.zeros_offset(), chunk.zero_pitch, &WeightPart::zeros);

    float global_scale = 0;
    if (source.part != nullptr) {
      global_scale = source.part->global_scale * dequant_factor(tile_code(format));
      if (has_row_scales(format)) {
        global_scale *= scale_at(format.scale_type, source.part->scales, source.row);
      }
    }
    std::memcpy(staging + sizeof(float) * row, &global_scale, sizeof(float));
  }
}

}  // namespace

std::vector<WeightChunk> split_into_chunks(const WeightDesc& desc, Layout layout,
                                           size_t staging_bytes) {
  WeightChunk chunk{layout,
                    0,
                    kTileRows,
                    value_bytes_per_row(desc.format, desc.size_k),
                    scale_bytes_per_row(desc.format, desc.size_k),
                    zero_bytes_per_row(desc.format, desc.size_k)};
  const auto max_rows = static_cast<int>(staging_bytes / chunk.bytes()) * kTileRows;
  if (max_rows == 0) {
    fail("a weight with {} columns is too wide for the GPU; use --device cpu", desc.size_k);
  }
  std::vector<WeightChunk> chunks;
  const int rows = desc.experts * count_row_tiles(desc) * kTileRows;
  for (; chunk.first_row < rows; chunk.first_row += max_rows) {
    chunk.rows = std::min(max_rows, rows - chunk.first_row);
    chunks.push_back(chunk);
  }
  return chunks;
}

void gather_chunk(const HostWeight& weight, const WeightChunk& chunk, uint8_t* host_staging) {
  // One core copies a fraction of what PCIe carries, and less from pages that it must fault in.
  const auto threads = static_cast<int>(std::clamp<size_t>(
      chunk.bytes() >> 21, 1, std::clamp(std::thread::hardware_concurrency(), 1U, 8U)));
  const auto gather_share = [&](int share) {
    gather_rows(weight, chunk, chunk.rows * share / threads, chunk.rows * (share + 1) / threads,
                host_staging);
  };
  std::vector<std::jthread> helpers;
  for (int share = 1; share < threads; ++share) helpers.emplace_back(gather_share, share);
  gather_share(0);
}

}  // namespace nybble::gpu
