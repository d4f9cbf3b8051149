// Reads packed weights back as rows, for libraries that want them row-major.
#include <numeric>

#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"

namespace nybble::gpu {
namespace {

// A thread per row and step. A block takes 16 rows by 4 tiles, so that it uses all that it fetches.
template <TileCode kCode, bool kKeepFp8>
struct UnpackKernel {
  static constexpr int kThreads = 256;
  static constexpr int kRows = 16;
  static constexpr int kSteps = kThreads / kRows;
  using Shared = NoShared;

  Tiles weight;
  int cols;
  int first;  // a packed row; for a gated weight, an output
  int count;
  int gated_part;  // -1 when not gated
  bool row_scales;
  void* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int index = block_y() * kRows + thread_index() / kSteps;
    const int step = block_x() * kSteps + thread_index() % kSteps;
    if (index >= count || step * kStepCols >= cols) return;
    const int row = gated_part < 0 ? first + index : gate_row(first + index) + 8 * gated_part;

    if constexpr (kKeepFp8) {
      const uint8_t* tile = weight.tile(row / kTileRows, step / kTileSteps);
      Words4 lanes;  // lane t has k = 2t and 2t + 1 in its low half, and k + 8 in its high half
      NYBBLE_UNROLL
      for (int t = 0; t < 4; ++t) {
        const int offset =
            step_offset<kCode>(row % kTileRows / kStripRows, row % 8 * 4 + t, step % kTileSteps);
        lanes[t] = load<uint32_t>(tile + offset + row % kStripRows / 8 * 4);
      }
      store(row_of(static_cast<uint8_t*>(out), index, cols) + step * kStepCols,
            Words4{{join_halves<0>(lanes[0], lanes[1]), join_halves<0>(lanes[2], lanes[3]),
                    join_halves<1>(lanes[0], lanes[1]), join_halves<1>(lanes[2], lanes[3])}});
    } else {
      Words4 halves[2];
      weight.read_row<kCode>(row, step, halves);
      if (kCode == TileCode::e4m3 && row_scales) {
        const float global_scale = weight.global_scale(row);
        NYBBLE_UNROLL
        for (int i = 0; i < 8; ++i) {
          uint32_t& pair = halves[i / 4][i % 4];
          pair = pack_bf16x2(low_bf16(pair) * global_scale, high_bf16(pair) * global_scale);
        }
      }
      Bf16* values = row_of(static_cast<Bf16*>(out), index, cols) + step * kStepCols;
      store(values, halves[0]);
      store(values + 8, halves[1]);
    }
  }
};

template <class Kernel>
void launch_unpack(const Stream& queue, const PackedWeight& weight, int part, int first, int count,
                   void* out) {
  const WeightDesc& desc = weight.desc;
  if (!desc.gated) {
    first = std::accumulate(desc.part_rows.begin(), desc.part_rows.begin() + part, first);
  }
  launch(queue, {ceil_div(desc.cols / kStepCols, Kernel::kSteps), ceil_div(count, Kernel::kRows)},
         Kernel{Tiles(weight), desc.cols, first, count, desc.gated ? part : -1,
                has_row_scales(desc.format), out});
}

}  // namespace

float unpack_rows(const Stream& queue, const PackedWeight& weight, int part, int first, int count,
                  bool keep_fp8, void* out) {
  const WeightFormat& format = weight.desc.format;
  if (keep_fp8) {
    launch_unpack<UnpackKernel<TileCode::e4m3, true>>(queue, weight, part, first, count, out);
  } else {
    Tiles::with_code(weight.desc, [&](auto code) {
      launch_unpack<UnpackKernel<decltype(code)::kValue, false>>(queue, weight, part, first, count,
                                                                 out);
    });
  }
  return has_row_scales(format) ? 1
                                : weight.global_scales[part] * decoded_factor(tile_code(format));
}

}  // namespace nybble::gpu
