#include "backends/gpu/pack.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "backends/gpu/tile_codec.h"
#include "core/error.h"

namespace nybble::gpu {
namespace {

// A block per tile, a thread per lane of a strip.
template <Element kElement>
struct PackKernel {
  static constexpr int kThreads = kTileStrips * 32;
  using Shared = NoShared;

  Slab slab;
  const uint8_t* staging;
  TileGrid grid;
  int cols;
  bool from_f16;
  uint8_t* packed;

  NYBBLE_DEVICE uint8_t scale(int row, int col) const {
    return col < cols ? staging[slab.scales_offset() + row * slab.scale_pitch + col / 16] : 0;
  }

  // One weight in the form that its word holds.
  NYBBLE_DEVICE uint32_t element(int row, int col) const {
    if (col >= cols) return 0;
    const uint8_t* values = staging + slab.values_offset() + row * slab.value_pitch;
    if constexpr (kElement == Element::e2m1) {
      const uint32_t group_scale = scale(row, col);
      if ((group_scale & 0x7F) == 0) return 0;
      return spread_e2m1(values[col / 2] >> col % 2 * 4 ^ (group_scale >> 4 & 8));
    } else if constexpr (kElement == Element::e4m3) {
      return values[col];
    } else {
      const auto bits = load<uint16_t>(values + 2 * col);
      return from_f16 ? to_bf16(f16_to_float(bits)).bits : bits;
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    wait_for_inputs();
    const int strip = thread_index() / 32;
    const int lane = thread_index() % 32;
    const int row = block_y() * kTileRows + strip * kStripRows + lane / 4;
    uint8_t* tile = packed + grid.tile_offset(slab.first_row / kTileRows + block_y(), block_x());

    for (int step = 0; step < kTileSteps; ++step) {
      const int col = block_x() * kTileCols + step * kStepCols + lane % 4 * 2;
      Words4 pairs;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int pair_row = row + i % 2 * 8;
        const int pair_col = col + i / 2 * 8;
        pairs[i] = element(pair_row, pair_col) | element(pair_row, pair_col + 1)
                                                     << (kElement == Element::e4m3 ? 8 : 16);
      }
      uint8_t* words = tile + step_offset<kElement>(strip, lane, step);
      if constexpr (kElement == Element::e2m1) {
        store(words, interleave_e2m1(pairs));
        if (const int upper = lane % 4; upper < 2) {
          tile[scales_offset(strip, lane / 4) + scale_byte(step, upper)] =
              encode_scale(scale(row + 8 * upper, col));
        }
      } else if constexpr (kElement == Element::e4m3) {
        store(words, Words2{{pairs[0] | pairs[2] << 16, pairs[1] | pairs[3] << 16}});
      } else {
        store(words, pairs);
      }
    }

    if (block_x() == 0 && thread_index() < kTileRows) {
      const int slab_row = block_y() * kTileRows + thread_index();
      store(packed + grid.multipliers_offset() + sizeof(float) * (slab.first_row + slab_row),
            load<float>(staging + sizeof(float) * slab_row) * decoded_factor(kElement));
    }
  }
};

struct SourceRow {
  const WeightPart* part;  // null for padding
  int row;
};

SourceRow source_of(const HostWeight& weight, int packed_row) {
  const WeightDesc& desc = weight.desc;
  if (desc.gated) {
    const int row = packed_row / kStripRows * 8 + packed_row % 8;
    return {row < desc.outputs() ? &weight.parts[packed_row % kStripRows / 8] : nullptr, row};
  }
  for (size_t part = 0; part < desc.part_rows.size(); ++part) {
    if (packed_row < desc.part_rows[part]) return {&weight.parts[part], packed_row};
    packed_row -= desc.part_rows[part];
  }
  return {nullptr, 0};
}

void gather_rows(const HostWeight& weight, const Slab& slab, int begin, int end, uint8_t* staging) {
  for (int row = begin; row < end; ++row) {
    const SourceRow source = source_of(weight, slab.first_row + row);
    const float multiplier = source.part != nullptr ? source.part->multiplier : 0.0F;
    std::memcpy(staging + sizeof(float) * row, &multiplier, sizeof(float));
    uint8_t* values = staging + slab.values_offset() + row * slab.value_pitch;
    uint8_t* scales = staging + slab.scales_offset() + row * slab.scale_pitch;
    if (source.part == nullptr) {
      std::memset(values, 0, slab.value_pitch);
      std::memset(scales, 0, slab.scale_pitch);
      continue;
    }
    std::memcpy(values, source.part->values + source.row * slab.value_pitch, slab.value_pitch);
    if (slab.scale_pitch != 0) {
      std::memcpy(scales, source.part->scales + source.row * slab.scale_pitch, slab.scale_pitch);
    }
  }
}

}  // namespace

std::vector<Slab> cut_slabs(const WeightDesc& desc, size_t staging_bytes) {
  Slab slab{0, kTileRows, value_bytes_per_row(desc.format, desc.cols),
            scale_bytes_per_row(desc.format, desc.cols)};
  const auto most_rows = static_cast<int>(staging_bytes / slab.bytes()) * kTileRows;
  if (most_rows == 0) {
    fail("a weight with {} columns is too wide for the GPU; use --device cpu", desc.cols);
  }
  std::vector<Slab> slabs;
  const int rows = TileGrid(desc).row_tiles * kTileRows;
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

void pack_slab(const Queue& queue, const WeightDesc& desc, const Slab& slab,
               const uint8_t* device_staging, void* destination) {
  const TileGrid grid(desc);
  with_element(grid.element, [&](auto element) {
    launch(queue, {grid.col_tiles, slab.rows / kTileRows},
           PackKernel<decltype(element)::kValue>{slab, device_staging, grid, desc.cols,
                                                 desc.format.element == Element::f16,
                                                 static_cast<uint8_t*>(destination)});
  });
}

}  // namespace nybble::gpu
