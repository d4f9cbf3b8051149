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
    const int row = packed_row / kStripRows * 8 + packed_row % 8;
    return {row < desc.part_sizes[0] ? &parts[packed_row % kStripRows / 8] : nullptr, row};
  }
  for (size_t part = 0; part < desc.part_sizes.size(); ++part) {
    if (packed_row < desc.part_sizes[part]) return {&parts[part], packed_row};
    packed_row -= desc.part_sizes[part];
  }
  return {nullptr, 0};
}

void gather_rows(const HostWeight& weight, const Slab& slab, int begin, int end, uint8_t* staging) {
  const WeightFormat& format = weight.desc.format;
  for (int row = begin; row < end; ++row) {
    const SourceRow source = source_of(weight, slab.first_row + row);
    const auto gather = [&](size_t offset, size_t pitch, const uint8_t* WeightPart::*array) {
      uint8_t* staged = staging + offset + row * pitch;
      if (source.part == nullptr) {
        std::memset(staged, 0, pitch);
      } else if (pitch != 0) {
        std::memcpy(staged, source.part->*array + source.row * pitch, pitch);
      }
    };
    gather(slab.values_offset(), slab.value_pitch, &WeightPart::values);
    gather(slab.scales_offset(), slab.scale_pitch, &WeightPart::scales);
    gather(slab.zeros_offset(), slab.zero_pitch, &WeightPart::zeros);

    float global_scale = 0;
    if (source.part != nullptr) {
      global_scale = source.part->global_scale * decoded_factor(tile_code(format));
      if (has_row_scales(format)) {
        global_scale *= scale_at(format.scale_type, source.part->scales, source.row);
      }
    }
    std::memcpy(staging + sizeof(float) * row, &global_scale, sizeof(float));
  }
}

}  // namespace

std::vector<Slab> cut_slabs(const WeightDesc& desc, Layout layout, size_t staging_bytes) {
  Slab slab{layout,
            0,
            kTileRows,
            value_bytes_per_row(desc.format, desc.size_k),
            scale_bytes_per_row(desc.format, desc.size_k),
            zero_bytes_per_row(desc.format, desc.size_k)};
  const auto most_rows = static_cast<int>(staging_bytes / slab.bytes()) * kTileRows;
  if (most_rows == 0) {
    fail("a weight with {} columns is too wide for the GPU; use --device cpu", desc.size_k);
  }
  std::vector<Slab> slabs;
  const int rows = desc.experts * count_row_tiles(desc) * kTileRows;
  for (; slab.first_row < rows; slab.first_row += most_rows) {
    slab.rows = std::min(most_rows, rows - slab.first_row);
    slabs.push_back(slab);
  }
  return slabs;
}

void gather_slab(const HostWeight& weight, const Slab& slab, uint8_t* host_staging) {
  // One core copies a fraction of what PCIe carries, and less from pages that it must fault in.
  const auto threads = static_cast<int>(std::clamp<size_t>(
      slab.bytes() >> 21, 1, std::clamp(std::thread::hardware_concurrency(), 1U, 8U)));
  const auto gather_share = [&](int share) {
    gather_rows(weight, slab, slab.rows * share / threads, slab.rows * (share + 1) / threads,
                host_staging);
  };
  std::vector<std::jthread> helpers;
  for (int share = 1; share < threads; ++share) helpers.emplace_back(gather_share, share);
  gather_share(0);
}

}  // namespace nybble::gpu
