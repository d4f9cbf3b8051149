// linear_f32, linear_int8 and expert_f32. They convert x once, and then give each task a block of
// tokens and some panels. Every output is a sum over k in ascending order, in a lane of its own.
#include <algorithm>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/panels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/dequantize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

// The converted x of a block is [K / kBlockDepth][row][kBlockDepth].
void convert_f32(const Bf16* x, int size_k, int row, int num_tokens, std::byte* block) {
  float* out = reinterpret_cast<float*>(block) + row * kBlockDepth;
  for (int k = 0; k < size_k; k += kBlockDepth) {
    to_floats(x + k, std::min(kBlockDepth, size_k - k), out + size_t{1} * k * num_tokens);
  }
}

HWY_NOINLINE void multiply_one_row(const WeightDesc& desc, const uint8_t* panel, const float* x,
                                   float* acc) {
  MultiplyRow sink{x, {}};
  NYBBLE_UNROLL for (Floats& sum : sink.acc) sum = hn::Zero(kF32);
  dequantize(desc, panel, 0, desc.size_k, sink);
  NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(sink.acc[v], acc + v * kLanes);
}

void multiply_f32(const WeightDesc& desc, const uint8_t* panel, const std::byte* block,
                  int num_tokens, float* acc) {
  const auto* x = reinterpret_cast<const float*>(block);
  if (num_tokens == 1) return multiply_one_row(desc, panel, x, acc);

  constexpr int kVectors = 2;
  HWY_ALIGN float weights[kBlockDepth * kPanelRows];
  const StoreWeights sink{weights};
  for (int k = 0; k < desc.size_k; k += kBlockDepth) {
    const int depth = std::min(kBlockDepth, desc.size_k - k);
    dequantize(desc, panel, k, depth, sink);
    const float* columns = x + size_t{1} * k * num_tokens;
    if (num_tokens == 2) {  // Only a whole panel gives two tokens enough independent accumulators.
      multiply_tile<2, kPanelVectors>(columns, kBlockDepth, weights, kPanelRows, depth, acc,
                                      kPanelRows);
      continue;
    }
    for (int lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
      multiply_rows<kVectors>(num_tokens, columns, kBlockDepth, weights + lane, kPanelRows, depth,
                              acc + lane, kPanelRows);
    }
  }
}

// The byte dot product takes one unsigned operand, so weights are raised by this much. NVFP4's are
// doubled first.
constexpr int kWeightOffset = 15;

// The converted x of a block is [K / 16][row] of these.
struct Int8Group {
  int8_t values[kNvfp4Group];
  float scale;
  float correction;  // takes kWeightOffset out again
};
static_assert(sizeof(Int8Group) <= kNvfp4Group * sizeof(float));

void convert_int8(const Bf16* x, int size_k, int row, int num_tokens, std::byte* block) {
  constexpr int kVectors = kNvfp4Group / kLanes;
  const hn::Rebind<int8_t, FloatTag> i8;
  Int8Group* out = reinterpret_cast<Int8Group*>(block) + row;
  for (int k = 0; k < size_k; k += kNvfp4Group, out += num_tokens) {
    Floats values[kVectors];
    Floats sizes = splat(0x1p-100F);
    Floats nans = hn::Zero(kF32);  // An infinity or a NaN must reach the output.
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load(x + k + v * kLanes);
      sizes = hn::Max(sizes, hn::Abs(values[v]));
      nans = hn::MulAdd(values[v], hn::Zero(kF32), nans);
    }
    const float largest = hn::ReduceMax(kF32, sizes);
    Floats total = nans;
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto steps = hn::NearestInt(hn::Mul(values[v], splat(127 / largest)));
      hn::StoreU(hn::DemoteTo(i8, steps), i8, out->values + v * kLanes);
      total = hn::Add(total, hn::ConvertTo(kF32, steps));
    }
    out->scale = largest / 127;
    out->correction = -kWeightOffset * hn::ReduceSum(kF32, total) * out->scale;
  }
}

// Each lane's 16 weights times a group of x.
HWY_INLINE Floats dot_group(const Bytes (&weights)[4], const Int8Group& x) {
  const hn::Repartition<int8_t, FloatTag> i8;
  hn::Vec<decltype(i8)> quads[4];
  NYBBLE_UNROLL for (int quad = 0; quad < 4; ++quad) {
    int32_t four;
    std::memcpy(&four, x.values + 4 * quad, sizeof four);
    quads[quad] = hn::BitCast(i8, hn::Set(kI32, four));
  }
#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL
  // Without VNNI, pairs are summed in 16 bits, where eight products of 30 and 127 fit.
  const hn::Repartition<int16_t, FloatTag> i16;
  auto pairs = hn::SatWidenMulPairwiseAdd(i16, weights[0], quads[0]);
  NYBBLE_UNROLL for (int quad = 1; quad < 4; ++quad) {
    pairs = hn::Add(pairs, hn::SatWidenMulPairwiseAdd(i16, weights[quad], quads[quad]));
  }
  const auto sum = hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(i16, 1));
#else
  auto sum = hn::Zero(kI32);
  NYBBLE_UNROLL for (int quad = 0; quad < 4; ++quad) {
    sum = hn::SumOfMulQuadAccumulate(kI32, weights[quad], quads[quad], sum);
  }
#endif
  return hn::MulAdd(hn::ConvertTo(kF32, sum), splat(x.scale), splat(x.correction));
}

// Sixteen columns of a panel, as the dot product takes them.
struct Nvfp4Columns {
  HWY_INLINE Bytes weights(int vector, int quad) const {
    return hn::TableLookupBytes(fp4_table(kWeightOffset), load_quad(group, vector, quad));
  }
  HWY_INLINE Floats scales(int vector) const {
    return load(group + kGroupValueBytes + vector * kLanes, 0.5F);
  }
  const uint8_t* group;
};

struct Int4Columns {
  HWY_INLINE Bytes weights(int vector, int quad) const {
    return hn::Sub(load_quad(values, vector, quad), header.zeros[vector]);
  }
  HWY_INLINE Floats scales(int vector) const { return header.scales[vector]; }
  const uint8_t* values;
  const GroupHeader& header;
};

// The weights stay in registers while the tokens pass, and the accumulators in the first-level
// cache.
template <class Columns>
HWY_INLINE void multiply_columns(const Columns& columns, const Int8Group* HWY_RESTRICT x,
                                 int num_tokens, float* HWY_RESTRICT acc) {
  constexpr int kVectors = 2;
  NYBBLE_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
    Bytes weights[kVectors][4];
    Floats scales[kVectors];
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
      scales[v] = columns.scales(first + v);
      NYBBLE_UNROLL for (int quad = 0; quad < 4; ++quad) {
        weights[v][quad] = columns.weights(first + v, quad);
      }
    }
    for (int row = 0; row < num_tokens; ++row) {
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* sum = acc + row * kPanelRows + (first + v) * kLanes;
        store(hn::MulAdd(dot_group(weights[v], x[row]), scales[v], load(sum)), sum);
      }
    }
  }
}

HWY_INLINE void multiply_groups(const WeightDesc& desc, const uint8_t* HWY_RESTRICT panel,
                                const Int8Group* HWY_RESTRICT x, int num_tokens,
                                float* HWY_RESTRICT acc) {
  const int size_k = desc.size_k;
  if (desc.format.element == Element::e2m1) {
    for (int k = 0; k < size_k; k += kNvfp4Group, panel += kGroupBytes, x += num_tokens) {
      prefetch_after(panel, kGroupBytes);
      multiply_columns(Nvfp4Columns{panel}, x, num_tokens, acc);
    }
    return;
  }
  const PanelGroups groups(desc);
  for (int group = 0, k = 0; k < size_k; ++group) {
    const GroupHeader header(desc.format, panel + groups.scales(group), panel + groups.zeros(group),
                             1, kWeightOffset);
    const uint8_t* values = panel + groups.values(group, k);
    const int end = std::min(size_k, k + groups.size);
    for (; k < end; k += kNvfp4Group, values += kGroupValueBytes, x += num_tokens) {
      prefetch_after(values, kGroupValueBytes);
      multiply_columns(Int4Columns{values, header}, x, num_tokens, acc);
    }
  }
}

void multiply_int8(const WeightDesc& desc, const uint8_t* panel, const std::byte* block,
                   int num_tokens, float* acc) {
  const auto* x = reinterpret_cast<const Int8Group*>(block);
  if (num_tokens > 1) return multiply_groups(desc, panel, x, num_tokens, acc);
  // Compiled for one token, the loop keeps its accumulators in registers.
  HWY_ALIGN float row[kPanelRows] = {};
  multiply_groups(desc, panel, x, 1, row);
  std::copy_n(row, kPanelRows, acc);
}

void write_outputs(const LinearArgs& args, const ExpertTile& block, int panel, const float* acc) {
  const Epilogue& epilogue = args.epilogue;
  const std::array<float, kPanelRows> biases = panel_biases(args, block.expert, panel);
  const std::array<float, kPanelRows> global_scales =
      panel_global_scales(*args.weight, block.expert, panel);
  const int width = epilogue.is_gated() ? kGatedRows : kPanelRows;
  const int count = std::min(width, args.outputs() - panel * width);
  for (int row = 0; row < block.num_tokens; ++row, acc += kPanelRows) {
    const auto scaled = [&](int i) HWY_ATTR {
      return hn::Add(hn::Mul(load(acc + i), load(&global_scales[i])), load(&biases[i]));
    };
    for (int i = 0; i < count; i += kLanes) {
      Floats y = scaled(i);
      if (epilogue.is_gated()) y = gated(epilogue.activation, y, scaled(kGatedRows + i));
      if (epilogue.activation == Activation::relu2) y = hn::Mul(at_least(y, 0), at_least(y, 0));
      const size_t at = size_t{1} * (block.first + row) * args.out_stride + panel * width + i;
      if (!epilogue.is_f32()) {
        store_up_to(y, static_cast<Bf16*>(args.out) + at, count - i);
        continue;
      }
      float* out = static_cast<float*>(args.out) + at;
      if (epilogue.accumulate) y = hn::Add(y, load_up_to(out, count - i));
      store_up_to(y, out, count - i);
    }
  }
}

// Tokens that meet a panel together. Their accumulators and the dequantized weights share the
// first-level cache.
constexpr int kBlockRows = 96;
static_assert(kExpertTileTokens <= kBlockRows);

struct Method {
  decltype(&convert_f32) convert;
  decltype(&multiply_f32) multiply;
};

// Each block is a range of the output's rows, and follows the one before. Row i takes its input
// from row sources[i] of x, or without sources from row i.
void run_blocks(Method method, const LinearArgs& args, std::span<const ExpertTile> blocks,
                const int32_t* sources, Workspace workspace, Threads& threads) {
  const WeightDesc& desc = args.weight->desc;
  const int first_token = blocks.front().first;
  const int num_tokens = blocks.back().first + blocks.back().num_tokens - first_token;
  const auto converted = [&](const ExpertTile& block) {
    return static_cast<std::byte*>(workspace.data) +
           (block.first - first_token) * converted_row_bytes(desc);
  };

  threads.run_ranges(num_tokens, desc.size_k / 2, [&](int first, int end) {
    const ExpertTile* block = blocks.data();
    for (int row = first_token + first; row < first_token + end; ++row) {
      while (row >= block->first + block->num_tokens) ++block;
      const size_t source = sources != nullptr ? sources[row] : row;
      method.convert(args.x + source * args.x_stride, desc.size_k, row - block->first,
                     block->num_tokens, converted(*block));
    }
  });

  const auto count = static_cast<int>(blocks.size());
  const int panels = panel_count(desc);
  const size_t bytes = panel_bytes(desc);
  const auto* data = static_cast<const uint8_t*>(args.weight->data);
  const int32_t* places = args.weight->expert_places;
  threads.run_ranges(count * panels, 2 * desc.size_k * (num_tokens / count),
                     [&](int first, int end) {
                       HWY_ALIGN float acc[kBlockRows * kPanelRows];
                       for (int item = first; item < end; ++item) {
                         const ExpertTile& block = blocks[item / panels];
                         const int panel = item % panels;
                         std::fill_n(acc, block.num_tokens * kPanelRows, 0.0F);
                         const int place = places != nullptr ? places[block.expert] : block.expert;
                         method.multiply(desc, data + (place * panels + panel) * bytes,
                                         converted(block), block.num_tokens, acc);
                         write_outputs(args, block, panel, acc);
                       }
                     });
}

void run_linear(Method method, const LinearArgs& args, Workspace workspace, Threads& threads) {
  // Equal blocks, of whole tiles.
  const int block_rows = ceil_div(args.num_tokens, ceil_div(args.num_tokens, kBlockRows) * 12) * 12;
  std::vector<ExpertTile> blocks;
  for (int first = 0; first < args.num_tokens; first += block_rows) {
    blocks.push_back({0, first, std::min(block_rows, args.num_tokens - first)});
  }
  run_blocks(method, args, blocks, nullptr, workspace, threads);
}

void linear_f32(const LinearArgs& args, Workspace workspace, Threads& threads) {
  run_linear({convert_f32, multiply_f32}, args, workspace, threads);
}

void linear_int8(const LinearArgs& args, Workspace workspace, Threads& threads) {
  run_linear({convert_int8, multiply_int8}, args, workspace, threads);
}

void expert_f32(const ExpertLinearArgs& args, Workspace workspace, Threads& threads) {
  const LinearArgs linear = args.as_dense();
  const ExpertTile* m_tile = args.expert_tiles;
  int assignments = 0;
  for (int i = 0; i < args.shape.max_tiles(args.num_tokens); ++i)
    assignments += m_tile[i].num_tokens;
  for (int done = 0; done < assignments;) {
    const ExpertTile* wave = m_tile;
    const int limit = done + kWaveAssignments;
    while (done < assignments && done + m_tile->num_tokens <= limit) done += m_tile++->num_tokens;
    run_blocks({convert_f32, multiply_f32}, linear, {wave, m_tile}, args.sorted_token_ids,
               workspace, threads);
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(linear_f32, LinearArgs)
NYBBLE_DISPATCH(linear_int8, LinearArgs)
NYBBLE_DISPATCH(expert_f32, ExpertLinearArgs)

}  // namespace nybble::cpu
#endif
