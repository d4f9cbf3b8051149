// Reads packed weights back as rows: for the embedding, and for libraries that want them row-major.
#include <numeric>

#include "backends/gpu/kernels.h"
#include "backends/gpu/tile_codec.h"

namespace nybble::gpu {
namespace {

template <Element kElement>
struct EmbedKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  EmbedArgs args;
  Tiles table;
  int cols;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    wait_for_inputs();
    const int step = block_y() * kThreads + thread_index();
    if (step * kStepCols >= cols) return;
    const Token token = args.tokens[block_x()];
    Words4 halves[2];
    table.read_row<kElement>(token, step, halves);
    const float multiplier = table.multiplier(token);
    float* out = row_of(args.residual, block_x(), args.stride) + step * kStepCols;
    NYBBLE_UNROLL
    for (int i = 0; i < kStepCols; ++i) {
      if (step * kStepCols + i < cols) out[i] = bf16_at(halves[i / 8], i % 8) * multiplier;
    }
  }
};

// A thread per row and step. A block takes 16 rows by 4 tiles, so that it uses all that it fetches.
template <Element kElement, bool kKeepFp8>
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
  void* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    wait_for_inputs();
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
            step_offset<kElement>(row % kTileRows / kStripRows, row % 8 * 4 + t, step % kTileSteps);
        lanes[t] = load<uint32_t>(tile + offset + row % kStripRows / 8 * 4);
      }
      store(row_of(static_cast<uint8_t*>(out), index, cols) + step * kStepCols,
            Words4{{join_halves<0>(lanes[0], lanes[1]), join_halves<0>(lanes[2], lanes[3]),
                    join_halves<1>(lanes[0], lanes[1]), join_halves<1>(lanes[2], lanes[3])}});
    } else {
      Words4 halves[2];
      weight.read_row<kElement>(row, step, halves);
      Bf16* values = row_of(static_cast<Bf16*>(out), index, cols) + step * kStepCols;
      store(values, halves[0]);
      store(values + 8, halves[1]);
    }
  }
};

template <class Kernel>
void launch_unpack(const Queue& queue, const PackedWeight& weight, int part, int first, int count,
                   void* out) {
  const WeightDesc& desc = weight.desc;
  if (!desc.gated) {
    first = std::accumulate(desc.part_rows.begin(), desc.part_rows.begin() + part, first);
  }
  launch(queue, {ceil_div(desc.cols / kStepCols, Kernel::kSteps), ceil_div(count, Kernel::kRows)},
         Kernel{Tiles(weight), desc.cols, first, count, desc.gated ? part : -1, out});
}

}  // namespace

void embed(const Queue& queue, const EmbedArgs& args, Workspace /*workspace*/) {
  const Tiles table(*args.table);
  const int cols = args.table->desc.cols;
  with_element(table.grid.element, [&](auto element) {
    using Kernel = EmbedKernel<decltype(element)::kValue>;
    launch(queue, {args.rows, ceil_div(cols, kStepCols * Kernel::kThreads)},
           Kernel{args, table, cols});
  });
}

void unpack_rows(const Queue& queue, const PackedWeight& weight, int part, int first, int count,
                 bool keep_fp8, void* out) {
  if (keep_fp8) {
    return launch_unpack<UnpackKernel<Element::e4m3, true>>(queue, weight, part, first, count, out);
  }
  with_element(tile_element(weight.desc.format.element), [&](auto element) {
    launch_unpack<UnpackKernel<decltype(element)::kValue, false>>(queue, weight, part, first, count,
                                                                  out);
  });
}

}  // namespace nybble::gpu
