// Vector helpers. Highway includes this once for each instruction set, hence the toggling guard.
#if defined(NYBBLE_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_CPU_SIMD_INL_H
#undef NYBBLE_CPU_SIMD_INL_H
#else
#define NYBBLE_CPU_SIMD_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <cmath>

#include "base/numbers.h"
#include "ops/linear/activation.h"

// For loops over arrays that must live in registers.
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")

// Defines the kernel `name` of kernels.h as the best of its compiled versions that this CPU runs.
#define NYBBLE_DISPATCH(name, Args)                                    \
  HWY_EXPORT(name);                                                    \
  void name(const Args& args, Workspace workspace, Threads& threads) { \
    HWY_DYNAMIC_DISPATCH(name)(args, workspace, threads);              \
  }

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::CappedTag<float, 16>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kF32;
inline constexpr int kLanes = hn::MaxLanes(kF32);
// As many vectors as a tile of accumulators may keep in registers, beside its operands.
inline constexpr int kTileVectors = HWY_REGISTERS >= 32 ? 24 : 12;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }

HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }

HWY_INLINE Floats load(const Bf16* from) {
  const hn::Rebind<hwy::bfloat16_t, FloatTag> bf16;
  return hn::PromoteTo(kF32, hn::LoadU(bf16, reinterpret_cast<const hwy::bfloat16_t*>(from)));
}

HWY_INLINE Floats load(const hwy::float16_t* from) {
  return hn::PromoteTo(kF32, hn::LoadU(hn::Rebind<hwy::float16_t, FloatTag>(), from));
}

// E4M3 codes other than NaN. Shifted into an FP16, a code is 2^-8 of its value.
HWY_INLINE Floats load_e4m3_over_256(const uint8_t* from) {
  const hn::Rebind<int16_t, FloatTag> i16;
  const auto codes =
      hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(from));
  const auto bits = hn::AndNot(hn::Set(i16, 0x4000), hn::ShiftLeft<7>(hn::PromoteTo(i16, codes)));
  const auto halves = hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), bits);
  return hn::PromoteTo(kF32, halves);
}

HWY_INLINE Floats load(const uint8_t* from, float factor = 1) {
  return hn::Mul(load_e4m3_over_256(from), splat(0x1p8F * factor));
}

HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }

HWY_INLINE void store(Floats values, Bf16* to) {
  const hn::Rebind<hwy::bfloat16_t, FloatTag> bf16;
  hn::StoreU(hn::DemoteTo(bf16, values), bf16, reinterpret_cast<hwy::bfloat16_t*>(to));
}

// These touch only the first `count` elements, if that is less than a vector. Other lanes load 0.
template <class T>
HWY_INLINE Floats load_up_to(const T* from, int count) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
  T padded[kLanes] = {};
  for (int i = 0; i < count; ++i) padded[i] = from[i];
  return load(padded);
}

template <class T>
HWY_INLINE void store_up_to(Floats values, T* to, int count) {
  if (HWY_LIKELY(count >= kLanes)) return store(values, to);
  T padded[kLanes];
  store(values, padded);
  for (int i = 0; i < count; ++i) to[i] = padded[i];
}

// Fills `to` with zeros up to a whole vector.
template <class T>
HWY_INLINE void to_floats(const T* from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) store(load_up_to(from + i, count - i), to + i);
}

HWY_INLINE float square_sum(const float* x, int count) {
  Floats sum = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = load_up_to(x + i, count - i);
    sum = hn::MulAdd(values, values, sum);
  }
  return hn::ReduceSum(kF32, sum);
}

HWY_INLINE float inverse_rms(const float* x, int count, float epsilon) {
  return 1 / std::sqrt(square_sum(x, count) / static_cast<float>(count) + epsilon);
}

// For x <= 0. Results that would be subnormal, and slow to multiply, are 0.
HWY_INLINE Floats exp_or_zero(Floats x) {
  const auto vanishes = hn::Lt(x, splat(-80));
  return hn::IfThenZeroElse(vanishes, hn::Exp(kF32, hn::IfThenZeroElse(vanishes, x)));
}

// A step of an online softmax. It turns `count` scores, which fill whole vectors, into weights that
// are relative to `best`, the largest score so far. `total` and `acc`, of `dim` elements, fade as
// that grows.
HWY_INLINE void weigh_scores(float* scores, int count, float scale, float& best, float& total,
                             float* acc, int dim) {
  Floats largest = splat(best);
  for (int k = 0; k < count; k += kLanes) largest = hn::Max(largest, load(scores + k));
  if (const float top = hn::ReduceMax(kF32, largest); top > best) {
    const float fade = std::exp((best - top) * scale);
    for (int i = 0; i < dim; i += kLanes) store(hn::Mul(load(acc + i), splat(fade)), acc + i);
    total *= fade;
    best = top;
  }
  const Floats base = splat(best);
  Floats sum = hn::Zero(kF32);
  for (int k = 0; k < count; k += kLanes) {
    const Floats weight = exp_or_zero(hn::Mul(hn::Sub(load(scores + k), base), splat(scale)));
    store(weight, scores + k);
    sum = hn::Add(sum, weight);
  }
  total += hn::ReduceSum(kF32, sum);
}

HWY_INLINE Floats times_sigmoid(Floats factor, Floats x) {
  const Floats exponent = hn::IfThenElse(hn::Lt(x, splat(-80)), splat(80), hn::Neg(x));
  return hn::Div(factor, hn::Add(splat(1), hn::Exp(kF32, exponent)));
}

HWY_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// These keep a NaN.
HWY_INLINE Floats at_most(Floats x, float limit) {
  return hn::IfThenElse(hn::Gt(x, splat(limit)), splat(limit), x);
}
HWY_INLINE Floats at_least(Floats x, float limit) {
  return hn::IfThenElse(hn::Lt(x, splat(limit)), splat(limit), x);
}

// This keeps an infinity too.
HWY_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats capped = hn::Mul(hn::Tanh(kF32, hn::Div(x, splat(cap))), splat(cap));
  return hn::IfThenElse(hn::IsFinite(x), capped, x);
}

HWY_INLINE Floats gated(Activation activation, Floats gate, Floats up) {
  Floats logit = gate;
  if (activation == Activation::geglu) {
    logit = hn::Mul(gate, hn::MulAdd(hn::Mul(gate, gate), splat(kGegluCubic), splat(kGegluLinear)));
  } else if (activation == Activation::clamped_swiglu) {
    gate = at_most(gate, kGateLimit);
    logit = hn::Mul(gate, splat(kClampedSlope));
    up = hn::Add(at_least(at_most(up, kGateLimit), -kGateLimit), splat(1));
  } else if (activation == Activation::capped_swiglu) {
    gate = soft_cap(gate, kGateCap);
    up = soft_cap(up, kUpCap);
  }
  return hn::Mul(times_sigmoid(gate, logit), up);
}

// acc[r][0 : kVectors * kLanes] += a[r][k] * b[k][the same], for k = 0, 1, ... in turn.
template <int kRows, int kVectors>
HWY_INLINE void multiply_tile(const float* a, int a_stride, const float* b, int b_stride, int depth,
                              float* acc, int sum_stride) {
  Floats tile[kRows][kVectors];
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
      tile[r][v] = load(acc + r * sum_stride + v * kLanes);
    }
  }
  _Pragma("GCC unroll 2") for (const float* end = a + depth; a != end; ++a, b += b_stride) {
    Floats operands[kVectors];
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] = load(b + v * kLanes);
    NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats factor = splat(a[r * a_stride]);
      NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
        tile[r][v] = hn::MulAdd(operands[v], factor, tile[r][v]);
      }
    }
  }
  NYBBLE_UNROLL for (int r = 0; r < kRows; ++r) {
    NYBBLE_UNROLL for (int v = 0; v < kVectors; ++v) {
      store(tile[r][v], acc + r * sum_stride + v * kLanes);
    }
  }
}

// The same for any number of rows, in the tallest tiles that fit.
template <int kVectors, int kRows = HWY_MIN(kTileVectors / kVectors, 12)>
HWY_INLINE void multiply_rows(int rows, const float* a, int a_stride, const float* b, int b_stride,
                              int depth, float* acc, int sum_stride) {
  for (; rows >= kRows; rows -= kRows, a += kRows * a_stride, acc += kRows * sum_stride) {
    multiply_tile<kRows, kVectors>(a, a_stride, b, b_stride, depth, acc, sum_stride);
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kRows > 4 ? 4 : kRows - 1;
    multiply_rows<kVectors, kFewer>(rows, a, a_stride, b, b_stride, depth, acc, sum_stride);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
