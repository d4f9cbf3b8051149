#include "conformance/weights.h"

#include <cmath>
#include <memory>
#include <span>

#include "catalog/catalog.h"
#include "core/error.h"

namespace nybble::conformance {
namespace {

constexpr int kE4m3Numbers = 254;

uint8_t e4m3_number(int index) {
  index %= kE4m3Numbers;
  return static_cast<uint8_t>(index < 0x7F ? index : index + 1);
}

// Truncates; |value| is below 65504.
uint16_t to_f16_bits(float value) {
  const float size = std::abs(value);
  const uint32_t magnitude = size < 0x1p-14F ? static_cast<uint32_t>(size * 0x1p24F)
                                             : (float_bits(size) - (112U << 23)) >> 13;
  return static_cast<uint16_t>(magnitude | (value < 0 ? 0x8000 : 0));
}

// A part whose bytes start at an odd address, as they may in a checkpoint.
class PartBuilder {
 public:
  PartBuilder(const WeightDesc& desc, size_t rows)
      : element_(desc.format.element),
        value_bytes_(rows * value_bytes_per_row(desc.format, desc.cols)),
        bytes_(std::make_shared<std::vector<uint8_t>>(
            1 + value_bytes_ + rows * scale_bytes_per_row(desc.format, desc.cols))) {}

  std::span<uint8_t> values() { return std::span(*bytes_).subspan(1, value_bytes_); }
  std::span<uint8_t> scales() { return std::span(*bytes_).subspan(1 + value_bytes_); }

  // For the formats without groups.
  void set(size_t index, float value) {
    if (element_ == Element::e4m3) {
      values()[index] = to_e4m3(value);
      return;
    }
    const uint16_t bits = element_ == Element::bf16 ? to_bf16(value).bits : to_f16_bits(value);
    values()[2 * index] = bits & 0xFF;
    values()[2 * index + 1] = bits >> 8;
  }

  WeightPart finish(float multiplier, float input_scale) {
    return {values().data(), scales().empty() ? nullptr : scales().data(), multiplier, input_scale,
            bytes_};
  }

 private:
  Element element_;
  size_t value_bytes_;
  std::shared_ptr<std::vector<uint8_t>> bytes_;
};

}  // namespace

std::string weight_name(const WeightDesc& desc) {
  constexpr std::string_view kElements[] = {"nvfp4", "fp8", "bf16", "fp16"};
  std::string parts;
  for (const int rows : desc.part_rows)
    parts += format_text("{}{}", parts.empty() ? "" : "+", rows);
  return format_text("{}{}-n{}-k{}{}", kElements[static_cast<int>(desc.format.element)],
                     desc.format == kNvfp4A16Weights ? "a16" : "", parts, desc.cols,
                     desc.gated ? "-gated" : "");
}

HostWeight random_weight(const WeightDesc& desc, Random& random) {
  HostWeight weight{desc, {}};
  for (const size_t rows : desc.part_rows) {
    PartBuilder part(desc, rows);
    float element_size = desc.format.element == Element::e4m3 ? 100.0F : 0.05F;
    if (desc.format.element == Element::e2m1) {
      for (uint8_t& pair : part.values()) pair = static_cast<uint8_t>(random.bits());
      for (uint8_t& scale : part.scales()) scale = 0x66 + random.below(25);  // 56 to 448
      element_size = 650.0F;
    } else {
      for (size_t i = 0; i < rows * desc.cols; ++i) part.set(i, element_size * random.normal());
    }
    const float gain = random.uniform(0.9F, 1.1F) * (weight.parts.size() % 2 == 0 ? 1.5F : 0.7F);
    // The largest inputs saturate.
    const float input_scale = desc.format.activation_bits < 16 ? random.uniform(0.015F, 0.03F) : 1;
    weight.parts.push_back(
        part.finish(gain / element_size / std::sqrt(static_cast<float>(desc.cols)), input_scale));
  }
  return weight;
}

HostWeight requantized(const HostWeight& nvfp4) {
  HostWeight weight{nvfp4.desc, {}};
  weight.desc.format = kFp8Weights;
  for (const WeightPart& from : nvfp4.parts) {
    PartBuilder part(weight.desc, weight.desc.part_rows[weight.parts.size()]);
    for (size_t i = 0; i < part.values().size(); ++i) {
      const float element = e2m1_to_float(from.values[i / 2] >> 4 * (i % 2) & 15);
      part.set(i,
               element * e4m3_to_float(from.scales[i / kNvfp4Group]) / kRequantizedWeightDivisor);
    }
    weight.parts.push_back(part.finish(from.multiplier * kRequantizedWeightDivisor, 1));
  }
  return weight;
}

WeightDesc every_code_desc(const WeightFormat& format) {
  return {format, 256, {format.element == Element::e2m1 ? 16 * 256 : 256}};
}

HostWeight every_code_weight(const WeightFormat& format) {
  const WeightDesc desc = every_code_desc(format);
  PartBuilder part(desc, desc.rows());
  for (int n = 0; n < desc.rows(); ++n) {
    for (int k = 0; k < desc.cols; ++k) {
      const size_t index = n * desc.cols + k;
      if (format.element == Element::e2m1) {
        part.values()[index / 2] |= (n + k) % 16 << 4 * (k % 2);
        part.scales()[index / kNvfp4Group] = e4m3_number(n / 16 + 61 * (k / kNvfp4Group));
      } else {
        const float shrink = format.element == Element::e4m3 ? 1 : 0x1p-12F;
        part.set(index, shrink * e4m3_to_float(e4m3_number(n + 61 * k)));
      }
    }
  }
  return {desc, {part.finish(0.25F, format.activation_bits < 16 ? 0.5F : 1)}};
}

}  // namespace nybble::conformance
