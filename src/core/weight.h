// The one description of a weight matrix. Nothing above the checkpoint readers knows its exporter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace nybble {

enum class Element : uint8_t { e2m1, e4m3, bf16, f16 };
enum class ScaleType : uint8_t { none, e4m3 };

// W[n][k] = element[n][k] * scale[n][k / group_size] * the multiplier of n's part.
struct WeightFormat {
  Element element = Element::bf16;
  ScaleType scale_type = ScaleType::none;
  int group_size = 0;        // 0 without group scales
  int activation_bits = 16;  // what the checkpoint declares for this layer's input

  bool operator==(const WeightFormat&) const = default;
};

inline constexpr int kNvfp4Group = 16;
inline constexpr WeightFormat kBf16Weights{};
inline constexpr WeightFormat kF16Weights{Element::f16};
inline constexpr WeightFormat kFp8Weights{Element::e4m3, ScaleType::none, 0, 8};
inline constexpr WeightFormat kNvfp4Weights{Element::e2m1, ScaleType::e4m3, kNvfp4Group, 4};
inline constexpr WeightFormat kNvfp4A16Weights{Element::e2m1, ScaleType::e4m3, kNvfp4Group, 16};

// Such as "NVFP4 W4A16" or "BF16".
std::string format_name(const WeightFormat& format);
size_t value_bytes_per_row(const WeightFormat& format, int cols);
size_t scale_bytes_per_row(const WeightFormat& format, int cols);

// A matrix [rows, cols] made of parts that share an input and a format, such as q, k and v.
struct WeightDesc {
  WeightFormat format;
  int cols = 0;
  std::vector<int> part_rows;
  bool gated = false;  // two equal parts, gate then up, that the layer joins as silu(gate) * up

  int rows() const;
  int outputs() const { return gated ? part_rows[0] : rows(); }
  size_t stored_bytes() const;  // values and group scales, as a checkpoint holds them
  bool operator==(const WeightDesc&) const = default;
};

// One part in host memory, row-major and possibly unaligned. Even k is in the low nibble.
// No scale or E4M3 element is NaN.
struct WeightPart {
  const uint8_t* values = nullptr;
  const uint8_t* scales = nullptr;
  float multiplier = 1.0F;
  float input_scale = 1.0F;           // static activation scale, where activation_bits < 16
  std::shared_ptr<const void> owner;  // keeps the bytes alive
};

struct HostWeight {
  WeightDesc desc;
  std::vector<WeightPart> parts;
};

// How a weight lies in device memory. catalog/layouts.h gives the sizes.
enum class Layout : uint8_t { none, cpu_panels, gpu_tiles };

struct PackedWeight {
  WeightDesc desc;
  Layout layout = Layout::none;
  const void* data = nullptr;      // device memory
  std::vector<float> multipliers;  // one per part
  float input_scale = 1.0F;        // the largest of the parts'
};

}  // namespace nybble
