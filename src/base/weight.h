// The one description of a weight matrix. Nothing above the checkpoint readers knows its exporter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace nybble {

enum class Element : uint8_t { e2m1, e4m3, bf16, f16, u4 };
enum class ScaleType : uint8_t { none, e4m3, bf16, f16, f32 };

// W[n][k] = (element[n][k] - zero[n][g]) * scale[n][g] * the global scale of n's part, where g is
// k / group_size. Only u4 has a zero. The formats are:
//
//   e2m1        E4M3 scales for groups of 16, which divides the width
//   u4          16- or 32-bit scales, for whole rows or groups of a multiple of 32, which divides
//               the width. The last group may be short
//   e4m3        no scales, or FP32 scales for whole rows or groups of a multiple of 128
//   bf16, f16   no scales
struct WeightFormat {
  Element element = Element::bf16;
  ScaleType scale_type = ScaleType::none;
  int group_size = 0;        // 0 without scales, or with one for each row
  int activation_bits = 16;  // what the checkpoint declares for this layer's input
  bool zero_points = false;  // without them, u4's zero is 8
  bool from_mxfp4 = false;   // its scales were powers of two; this changes only the format's name

  bool operator==(const WeightFormat&) const = default;
};

inline constexpr int kNvfp4Group = 16;
inline constexpr WeightFormat kBf16Weights{};
inline constexpr WeightFormat kF16Weights{Element::f16};
inline constexpr WeightFormat kFp8Weights{Element::e4m3, ScaleType::none, 0, 8};
inline constexpr WeightFormat kNvfp4Weights{Element::e2m1, ScaleType::e4m3, kNvfp4Group, 4};
inline constexpr WeightFormat kNvfp4A16Weights{Element::e2m1, ScaleType::e4m3, kNvfp4Group, 16};

inline constexpr int kInt4GroupMultiple = 32;
inline constexpr int kSymmetricZero = 8;
// A 16- or 32-bit scale is smaller than this, and may be negative or zero.
inline constexpr float kScaleLimit = 256;

constexpr WeightFormat int4_weights(ScaleType scale_type, int group_size, bool zero_points) {
  return {Element::u4, scale_type, group_size, 16, zero_points};
}
// Their checkpoints scale each token's input as it comes, so they have no input scale.
constexpr WeightFormat scaled_fp8_weights(int group_size) {
  return {Element::e4m3, ScaleType::f32, group_size, 16};
}

// Such as "NVFP4 W4A16" or "BF16".
std::string format_name(const WeightFormat& format);
int groups_per_row(const WeightFormat& format, int size_k);  // 0 without scales
size_t value_bytes_per_row(const WeightFormat& format, int size_k);
size_t scale_bytes_per_row(const WeightFormat& format, int size_k);
size_t zero_bytes_per_row(const WeightFormat& format, int size_k);

// Scale `index` of an array that may be unaligned.
NYBBLE_ANYWHERE float scale_at(ScaleType type, const uint8_t* scales, size_t index) {
  if (type == ScaleType::e4m3) return e4m3_to_float(scales[index]);
  const auto half = [&](size_t at) {
    return static_cast<uint16_t>(scales[2 * at] | scales[2 * at + 1] << 8);
  };
  if (type == ScaleType::f32)
    return bits_float(half(2 * index) | uint32_t{half(2 * index + 1)} << 16);
  return type == ScaleType::bf16 ? to_float(Bf16{half(index)}) : f16_to_float(half(index));
}

// A matrix [N, K] made of parts that share an input and a format, such as q, k and v.
struct WeightDesc {
  WeightFormat format;
  int size_k = 0;
  std::vector<int> part_sizes;  // the N of each part
  bool interleaved = false;     // two equal parts, packed so that one thread has row n of both
  int experts = 1;              // a stack of this many such matrices

  int size_n() const;           // of one expert
  size_t stored_bytes() const;  // of every expert, about as a checkpoint holds them
  std::string key() const;      // such as "NVFP4 W4A16 17408+17408x5120"
  bool operator==(const WeightDesc&) const = default;
};

// One part in host memory, row-major and possibly unaligned. Even k is in the low nibble.
// No scale or E4M3 element is NaN.
struct WeightPart {
  const uint8_t* values = nullptr;
  const uint8_t* scales = nullptr;
  float global_scale = 1.0F;
  float input_scale = 1.0F;           // static activation scale, where activation_bits < 16
  std::shared_ptr<const void> owner;  // keeps the bytes alive
  const uint8_t* zeros = nullptr;     // a byte for each group, from 0 to 15
};

struct HostWeight {
  WeightDesc desc;
  std::vector<WeightPart> parts;  // [expert][part]
};

// How a weight lies in device memory. kernels/catalog/layouts.h gives the sizes.
enum class Layout : uint8_t { none, cpu_panels, gpu_tiles, fp4_tiles, cdna_tiles };

struct PackedWeight {
  WeightDesc desc;
  Layout layout = Layout::none;
  const void* data = nullptr;        // device memory
  std::vector<float> global_scales;  // [expert][part]
  float input_scale = 1.0F;          // the largest of the parts'
  // Of a stack of which the device has only some: where each expert lies in it. Device memory.
  const int32_t* expert_places = nullptr;
};

}  // namespace nybble
