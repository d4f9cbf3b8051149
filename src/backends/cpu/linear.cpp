// linear_f32 and linear_int8. Both convert x once, and then give each task a block of rows and a
// run of panels. Every output is a sum over k in ascending order, in a lane of its own.
#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels.h"
#include "backends/cpu/panels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/linear.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr int kPanelVectors = kPanelRows / kLanes;
// The hardware's prefetcher stops at each 4 KiB page, and is late when decoding keeps a core busy.
constexpr int kPrefetchBytes = 2048;

constexpr hn::Repartition<uint8_t, FloatTag> kU8;
constexpr hn::RebindToSigned<FloatTag> kI32;
using Bytes = hn::Vec<decltype(kU8)>;

// Twice the value of each FP4 code, plus `offset`.
HWY_INLINE Bytes fp4_table(int offset) {
  return hn::Add(
      hn::Dup128VecFromValues(kU8, 0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244),
      hn::Set(kU8, offset));
}

// The four codes k = 4 * quad, ... of each lane's row in a group, looked up in `table`.
HWY_INLINE Bytes load_quad(const uint8_t* group, int vector, int quad, Bytes table) {
  Bytes codes = hn::LoadU(kU8, group + (quad / 2 * kPanelRows + vector * kLanes) * 4);
  if (quad % 2 == 1) codes = hn::BitCast(kU8, hn::ShiftRight<4>(hn::BitCast(kI32, codes)));
  return hn::TableLookupBytes(table, hn::And(codes, hn::Set(kU8, 15)));
}

HWY_INLINE void prefetch_after(const uint8_t* data, int bytes) {
  NYBBLE_UNROLL for (int at = 0; at < bytes; at += 64) hwy::Prefetch(data + kPrefetchBytes + at);
}

// Where memory is the limit: while one window is read in order, the next is fetched as four streams
// of a page each. That keeps more reads in flight, and makes BF16 decode a quarter faster on Zen 2.
HWY_INLINE void prefetch_next_window(const uint8_t* data) {
  constexpr uintptr_t kPage = 4096;
  constexpr uintptr_t kWindow = 4 * kPage;
  const uintptr_t offset = reinterpret_cast<uintptr_t>(data) % kWindow;
  const uintptr_t line = offset / 64;
  __builtin_prefetch(data - offset + kWindow + line % 4 * kPage + line / 4 * 64, 0, 2);
}

// The decoders hand each vector of weights, exact and in ascending k, to one of these two.
struct StoreWeights {
  HWY_INLINE void operator()(int k, int vector, Floats weights) const {
    store(weights, block + k * kPanelRows + vector * kLanes);
  }
  float* block;
};

struct MultiplyRow {
  HWY_INLINE void operator()(int k, int vector, Floats weights) {
    sums[vector] = hn::MulAdd(weights, splat(x[k]), sums[vector]);
  }
  const float* x;
  Floats sums[kPanelVectors];
};

template <class T, class Sink>
HWY_INLINE void decode_plain(const uint8_t* panel, int first, int depth, Sink& sink) {
  const T* column = reinterpret_cast<const T*>(panel) + size_t{1} * first * kPanelRows;
  for (int k = 0; k < depth; ++k, column += kPanelRows) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(column);
    sizeof(T) == 2 ? prefetch_next_window(bytes) : prefetch_after(bytes, 1);
    NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) sink(k, v, load(column + v * kLanes));
  }
}

// Byte `index` of each lane, as a signed integer times 2^24.
HWY_INLINE Floats top_byte(Bytes bytes, int index) {
  const uint32_t pick = 0x00808080U | index << 24;
  const auto picks =
      hn::Dup128VecFromValues(kI32, pick, pick + (4 << 24), pick + (8 << 24), pick + (12 << 24));
  return hn::ConvertTo(kF32,
                       hn::BitCast(kI32, hn::TableLookupBytesOr0(bytes, hn::BitCast(kU8, picks))));
}

template <class Sink>
HWY_INLINE void decode_nvfp4(const uint8_t* panel, int first, int depth, Sink& sink) {
  const uint8_t* group = panel + size_t{1} * first / kNvfp4Group * kGroupBytes;
  for (int k = 0; k < depth; k += kNvfp4Group, group += kGroupBytes) {
    prefetch_after(group, kGroupBytes);
    Floats scales[kPanelVectors];
    NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      scales[v] = load(group + kGroupValueBytes + v * kLanes, 0x1p-25F);
    }
    NYBBLE_UNROLL for (int quad = 0; quad < 4; ++quad) {
      Bytes doubled[kPanelVectors];
      NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        doubled[v] = load_quad(group, v, quad, fp4_table(0));
      }
      NYBBLE_UNROLL for (int i = 0; i < 4; ++i) {
        NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sink(k + 4 * quad + i, v, hn::Mul(top_byte(doubled[v], i), scales[v]));
        }
      }
    }
  }
}

template <class Sink>
HWY_INLINE void decode(Element element, const uint8_t* panel, int first, int depth, Sink& sink) {
  if (element == Element::e2m1) decode_nvfp4(panel, first, depth, sink);
  if (element == Element::e4m3) decode_plain<uint8_t>(panel, first, depth, sink);
  if (element == Element::bf16) decode_plain<Bf16>(panel, first, depth, sink);
  if (element == Element::f16) decode_plain<hwy::float16_t>(panel, first, depth, sink);
}

// The converted x of a block is [cols / kBlockDepth][row][kBlockDepth].
void convert_f32(const Bf16* x, int cols, int row, int rows, std::byte* block) {
  float* out = reinterpret_cast<float*>(block) + row * kBlockDepth;
  for (int k = 0; k < cols; k += kBlockDepth) {
    widen(x + k, std::min(kBlockDepth, cols - k), out + size_t{1} * k * rows);
  }
}

HWY_NOINLINE void multiply_one_row(const WeightDesc& desc, const uint8_t* panel, const float* x,
                                   float* sums) {
  MultiplyRow sink{x, {}};
  NYBBLE_UNROLL for (Floats& sum : sink.sums) sum = hn::Zero(kF32);
  decode(desc.format.element, panel, 0, desc.cols, sink);
  NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(sink.sums[v], sums + v * kLanes);
}

void multiply_f32(const WeightDesc& desc, const uint8_t* panel, const std::byte* block, int rows,
                  float* sums) {
  const auto* x = reinterpret_cast<const float*>(block);
  if (rows == 1) return multiply_one_row(desc, panel, x, sums);

  constexpr int kVectors = 2;
  HWY_ALIGN float weights[kBlockDepth * kPanelRows];
  const StoreWeights sink{weights};
  for (int k = 0; k < desc.cols; k += kBlockDepth) {
    const int depth = std::min(kBlockDepth, desc.cols - k);
    decode(desc.format.element, panel, k, depth, sink);
    const float* columns = x + size_t{1} * k * rows;
    if (rows == 2) {  // Only a whole panel gives two rows enough independent sums.
      multiply_tile<2, kPanelVectors>(columns, kBlockDepth, weights, kPanelRows, depth, sums,
                                      kPanelRows);
      continue;
    }
    for (int lane = 0; lane < kPanelRows; lane += kVectors * kLanes) {
      multiply_rows<kVectors>(rows, columns, kBlockDepth, weights + lane, kPanelRows, depth,
                              sums + lane, kPanelRows);
    }
  }
}

// The byte dot product takes one unsigned operand, so doubled weights are raised by this much.
constexpr int kWeightOffset = 12;

// The converted x of a block is [cols / 16][row] of these.
struct Int8Group {
  int8_t values[kNvfp4Group];
  float scale;
  float correction;  // takes kWeightOffset out again
};
static_assert(sizeof(Int8Group) <= kNvfp4Group * sizeof(float));

void convert_int8(const Bf16* x, int cols, int row, int rows, std::byte* block) {
  constexpr int kVectors = kNvfp4Group / kLanes;
  const hn::Rebind<int8_t, FloatTag> i8;
  Int8Group* out = reinterpret_cast<Int8Group*>(block) + row;
  for (int k = 0; k < cols; k += kNvfp4Group, out += rows) {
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
  // Without VNNI, pairs are summed in 16 bits, where eight products of 24 and 127 fit.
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

// A group's weights stay in registers while the rows pass, and the sums in the first-level cache.
HWY_INLINE void multiply_groups(int cols, const uint8_t* HWY_RESTRICT group,
                                const Int8Group* HWY_RESTRICT x, int rows,
                                float* HWY_RESTRICT sums) {
  constexpr int kVectors = 2;
  for (int k = 0; k < cols; k += kNvfp4Group, group += kGroupBytes, x += rows) {
    prefetch_after(group, kGroupBytes);
    NYBBLE_UNROLL for (int first = 0; first < kPanelVectors; first += kVectors) {
      Bytes weights[kVectors][4];
      Floats scales[kVectors];
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        scales[v] = load(group + kGroupValueBytes + (first + v) * kLanes, 0.5F);
        NYBBLE_UNROLL for (int quad = 0; quad < 4; ++quad) {
          weights[v][quad] = load_quad(group, first + v, quad, fp4_table(kWeightOffset));
        }
      }
      for (int row = 0; row < rows; ++row) {
        NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* sum = sums + row * kPanelRows + (first + v) * kLanes;
          store(hn::MulAdd(dot_group(weights[v], x[row]), scales[v], load(sum)), sum);
        }
      }
    }
  }
}

void multiply_int8(const WeightDesc& desc, const uint8_t* panel, const std::byte* block, int rows,
                   float* sums) {
  const auto* x = reinterpret_cast<const Int8Group*>(block);
  // Compiled for one row, the loop keeps its sums in registers.
  if (rows == 1) return multiply_groups(desc.cols, panel, x, 1, sums);
  multiply_groups(desc.cols, panel, x, rows, sums);
}

void write_outputs(const LinearArgs& args, int panel, int first_row, int rows, const float* sums) {
  const WeightDesc& desc = args.weight->desc;
  const std::array<float, kPanelRows> multipliers = panel_multipliers(*args.weight, panel);
  const int width = desc.gated ? kGatedRows : kPanelRows;
  const int count = std::min(width, desc.outputs() - panel * width);
  for (int row = 0; row < rows; ++row, sums += kPanelRows) {
    for (int i = 0; i < count; i += kLanes) {
      Floats y = hn::Mul(load(sums + i), load(&multipliers[i]));
      if (desc.gated) {
        y = hn::Mul(silu(y),
                    hn::Mul(load(sums + kGatedRows + i), load(&multipliers[kGatedRows + i])));
      }
      const size_t at = size_t{1} * (first_row + row) * args.out_stride + panel * width + i;
      if (args.output == LinearOutput::bf16) {
        store_up_to(y, static_cast<Bf16*>(args.out) + at, count - i);
        continue;
      }
      float* out = static_cast<float*>(args.out) + at;
      if (args.output == LinearOutput::add_f32) y = hn::Add(y, load_up_to(out, count - i));
      store_up_to(y, out, count - i);
    }
  }
}

// Rows that meet a panel together. Their sums and the decoded weights share the first-level cache.
constexpr int kBlockRows = 96;

template <auto convert, auto multiply>
void run_linear(const LinearArgs& args, Workspace workspace, Threads& threads) {
  const WeightDesc& desc = args.weight->desc;
  const int blocks = ceil_div(args.rows, kBlockRows);
  const int block_rows = ceil_div(args.rows, blocks * 12) * 12;  // even shares, of whole tiles
  const auto rows_of = [&](int block) {
    return std::min(block_rows, args.rows - block * block_rows);
  };
  const auto converted = [&](int block) {
    return static_cast<std::byte*>(workspace.data) + block * block_rows * converted_row_bytes(desc);
  };

  threads.run_ranges(args.rows, desc.cols / 2, [&](int first, int end) {
    for (int row = first; row < end; ++row) {
      const int block = row / block_rows;
      convert(args.x + size_t{1} * row * args.x_stride, desc.cols, row % block_rows, rows_of(block),
              converted(block));
    }
  });

  const int panels = panel_count(desc);
  const size_t bytes = panel_bytes(desc);
  threads.run_ranges(blocks * panels, 2 * desc.cols * rows_of(0), [&](int first, int end) {
    HWY_ALIGN float sums[kBlockRows * kPanelRows];
    for (int item = first; item < end; ++item) {
      const int block = item / panels;
      const int panel = item % panels;
      const int rows = rows_of(block);
      std::fill_n(sums, rows * kPanelRows, 0.0F);
      multiply(desc, static_cast<const uint8_t*>(args.weight->data) + panel * bytes,
               converted(block), rows, sums);
      write_outputs(args, panel, block * block_rows, rows, sums);
    }
  });
}

void linear_f32(const LinearArgs& args, Workspace workspace, Threads& threads) {
  run_linear<convert_f32, multiply_f32>(args, workspace, threads);
}

void linear_int8(const LinearArgs& args, Workspace workspace, Threads& threads) {
  run_linear<convert_int8, multiply_int8>(args, workspace, threads);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

NYBBLE_DISPATCH(linear_f32, LinearArgs)
NYBBLE_DISPATCH(linear_int8, LinearArgs)

}  // namespace nybble::cpu
#endif
