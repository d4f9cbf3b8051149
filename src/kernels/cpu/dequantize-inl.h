// Vector access to the layout of kernels/catalog/cpu_panels.h, once for each instruction set.
#if defined(NYBBLE_CPU_DEQUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_DEQUANTIZE_INL_H
#undef NYBBLE_CPU_DEQUANTIZE_INL_H
#else
#define NYBBLE_CPU_DEQUANTIZE_INL_H
#endif

#include <algorithm>

#include "kernels/catalog/cpu_panels.h"
#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

inline constexpr int kPanelVectors = kPanelRows / kLanes;
// The hardware's prefetcher stops at each 4 KiB page, and lags while a core is busy dequantizing.
inline constexpr int kPrefetchBytes = 2048;

inline constexpr hn::Repartition<uint8_t, FloatTag> kU8;
inline constexpr hn::RebindToSigned<FloatTag> kI32;
using Bytes = hn::Vec<decltype(kU8)>;

// Twice the value of each FP4 code, plus `offset`.
HWY_INLINE Bytes fp4_table(int offset) {
  return hn::Add(
      hn::Dup128VecFromValues(kU8, 0, 1, 2, 3, 4, 6, 8, 12, 0, 255, 254, 253, 252, 250, 248, 244),
      hn::Set(kU8, offset));
}

// The four codes k = 4 * quad, ... of each lane's row in a group.
HWY_INLINE Bytes load_quad(const uint8_t* group, int vector, int quad) {
  Bytes codes = hn::LoadU(kU8, group + (quad / 2 * kPanelRows + vector * kLanes) * 4);
  if (quad % 2 == 1) codes = hn::BitCast(kU8, hn::ShiftRight<4>(hn::BitCast(kI32, codes)));
  return hn::And(codes, hn::Set(kU8, 15));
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

// The dequantizers hand each vector of weights, in ascending k, to one of these two.
struct StoreWeights {
  HWY_INLINE void operator()(int k, int vector, Floats weights) const {
    store(weights, block + k * kPanelRows + vector * kLanes);
  }
  float* block;
};

struct MultiplyRow {
  HWY_INLINE void operator()(int k, int vector, Floats weights) {
    acc[vector] = hn::MulAdd(weights, splat(x[k]), acc[vector]);
  }
  const float* x;
  Floats acc[kPanelVectors];
};

template <class T, class Sink>
HWY_INLINE void dequantize_unscaled(const uint8_t* panel, int first, int depth, Sink& sink) {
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

// Columns k to k + 3, from a signed byte for each, times 2^24 and `scales`.
template <class Sink>
HWY_INLINE void dequantize_quad(const Bytes (&quads)[kPanelVectors],
                                const Floats (&scales)[kPanelVectors], int k, Sink& sink) {
  NYBBLE_UNROLL for (int i = 0; i < 4; ++i) {
    NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sink(k + i, v, hn::Mul(top_byte(quads[v], i), scales[v]));
    }
  }
}

template <class Sink>
HWY_INLINE void dequantize_nvfp4(const uint8_t* panel, int first, int depth, Sink& sink) {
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
        doubled[v] = hn::TableLookupBytes(fp4_table(0), load_quad(group, v, quad));
      }
      dequantize_quad(doubled, scales, k + 4 * quad, sink);
    }
  }
}

// A group's scales times `factor`, and its zero points less `offset` in each byte of their lanes.
struct GroupHeader {
  HWY_INLINE GroupHeader(const WeightFormat& format, const uint8_t* scale_bytes,
                         const uint8_t* zero_bytes, float factor, int offset) {
    prefetch_after(scale_bytes, 128);
    NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      if (format.scale_type == ScaleType::f32) {
        scales[v] = load(reinterpret_cast<const float*>(scale_bytes) + v * kLanes);
      } else if (format.scale_type == ScaleType::f16) {
        scales[v] = load(reinterpret_cast<const hwy::float16_t*>(scale_bytes) + v * kLanes);
      } else {
        scales[v] = load(reinterpret_cast<const Bf16*>(scale_bytes) + v * kLanes);
      }
      scales[v] = hn::Mul(scales[v], splat(factor));
      zeros[v] = hn::Set(kU8, kSymmetricZero);
      if (format.zero_points) {
        const auto bytes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), zero_bytes + v * kLanes);
        zeros[v] = hn::BitCast(kU8, hn::Mul(hn::PromoteTo(kI32, bytes), hn::Set(kI32, 0x01010101)));
      }
      zeros[v] = hn::Sub(zeros[v], hn::Set(kU8, offset));
    }
  }

  Floats scales[kPanelVectors];
  Bytes zeros[kPanelVectors];
};

// Int4 and scaled E4M3.
template <class Sink>
HWY_INLINE void dequantize_groups(const WeightDesc& desc, const uint8_t* panel, int first,
                                  int depth, Sink& sink) {
  const PanelGroups groups(desc);
  const bool int4 = desc.format.element == Element::u4;
  for (int group = first / groups.size, k = 0; k < depth; ++group) {
    const GroupHeader header(desc.format, panel + groups.scales(group), panel + groups.zeros(group),
                             int4 ? 0x1p-24F : 0x1p8F, 0);
    const uint8_t* values = panel + groups.values(group, first + k);
    const int end = std::min(depth, (group + 1) * groups.size - first);
    for (; int4 && k < end; k += 8, values += 4 * kPanelRows) {
      prefetch_after(values, 4 * kPanelRows);
      NYBBLE_UNROLL for (int quad = 0; quad < 2; ++quad) {
        Bytes centered[kPanelVectors];
        NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          centered[v] = hn::Sub(load_quad(values, v, quad), header.zeros[v]);
        }
        dequantize_quad(centered, header.scales, k + 4 * quad, sink);
      }
    }
    for (; k < end; ++k, values += kPanelRows) {
      prefetch_after(values, 1);
      NYBBLE_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sink(k, v, hn::Mul(load_e4m3_over_256(values + v * kLanes), header.scales[v]));
      }
    }
  }
}

// Columns [first, first + depth), which the sink numbers from 0.
template <class Sink>
HWY_INLINE void dequantize(const WeightDesc& desc, const uint8_t* panel, int first, int depth,
                           Sink& sink) {
  if (has_group_headers(desc.format)) return dequantize_groups(desc, panel, first, depth, sink);
  const Element element = desc.format.element;
  if (element == Element::e2m1) dequantize_nvfp4(panel, first, depth, sink);
  if (element == Element::e4m3) dequantize_unscaled<uint8_t>(panel, first, depth, sink);
  if (element == Element::bf16) dequantize_unscaled<Bf16>(panel, first, depth, sink);
  if (element == Element::f16) dequantize_unscaled<hwy::float16_t>(panel, first, depth, sink);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
