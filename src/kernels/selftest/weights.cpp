#include "kernels/selftest/weights.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <span>

#include "base/error.h"
#include "kernels/catalog/catalog.h"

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

void write_little_endian(uint32_t bits, size_t bytes, uint8_t* to) {
  for (size_t i = 0; i < bytes; ++i) to[i] = bits >> 8 * i & 0xFF;
}

// A part whose bytes start at an odd address, as they may in a checkpoint.
class PartBuilder {
 public:
  PartBuilder(const WeightDesc& desc, size_t rows)
      : format_(desc.format),
        value_bytes_(rows * value_bytes_per_row(desc.format, desc.size_k)),
        scale_bytes_(rows * scale_bytes_per_row(desc.format, desc.size_k)),
        bytes_(std::make_shared<std::vector<uint8_t>>(
            1 + value_bytes_ + scale_bytes_ +
            rows * zero_bytes_per_row(desc.format, desc.size_k))) {}

  std::span<uint8_t> values() { return std::span(*bytes_).subspan(1, value_bytes_); }
  std::span<uint8_t> scales() { return std::span(*bytes_).subspan(1 + value_bytes_, scale_bytes_); }
  std::span<uint8_t> zeros() { return std::span(*bytes_).subspan(1 + value_bytes_ + scale_bytes_); }

  // For elements of 8 or 16 bits.
  void set(size_t index, float value) {
    if (format_.element == Element::e4m3) {
      values()[index] = to_e4m3(value);
      return;
    }
    const bool bf16 = format_.element == Element::bf16;
    write_little_endian(bf16 ? to_bf16(value).bits : to_f16_bits(value), 2, &values()[2 * index]);
  }

  void set_wide_scale(size_t index, float value) {
    if (format_.scale_type == ScaleType::f32) {
      return write_little_endian(float_bits(value), 4, &scales()[4 * index]);
    }
    const bool bf16 = format_.scale_type == ScaleType::bf16;
    write_little_endian(bf16 ? to_bf16(value).bits : to_f16_bits(value), 2, &scales()[2 * index]);
  }

  WeightPart finish(float global_scale, float input_scale) {
    const auto or_null = [](std::span<uint8_t> bytes) {
      return bytes.empty() ? nullptr : bytes.data();
    };
    return {values().data(), or_null(scales()), global_scale, input_scale,
            bytes_,          or_null(zeros())};
  }

 private:
  WeightFormat format_;
  size_t value_bytes_;
  size_t scale_bytes_;
  std::shared_ptr<std::vector<uint8_t>> bytes_;
};

// Returns the usual size of an element times its scale.
float fill_randomly(const WeightDesc& desc, size_t rows, PartBuilder& part, Random& random) {
  const Element element = desc.format.element;
  float size = element == Element::e4m3 ? 100.0F : 0.05F;
  if (element == Element::e2m1 || element == Element::u4) {
    for (uint8_t& pair : part.values()) pair = static_cast<uint8_t>(random.bits());
    for (uint8_t& zero : part.zeros()) zero = random.below(16);
    size = desc.format.zero_points ? 6.5F : 4.6F;
  } else {
    for (size_t i = 0; i < rows * desc.size_k; ++i) part.set(i, size * random.normal());
  }
  if (element == Element::e2m1) {
    for (uint8_t& scale : part.scales()) scale = 0x66 + random.below(25);  // 56 to 448
    return 650.0F;
  }
  if (!has_wide_scales(desc.format)) return size;

  const float usual = 0.02F / size;
  for (size_t i = 0; i < rows * groups_per_row(desc.format, desc.size_k); ++i) {
    const int kind = random.below(32);
    const float scale = usual * random.uniform(0.4F, 1.6F);
    part.set_wide_scale(i, kind == 0 ? 0 : (kind < 8 ? -scale : scale));
  }
  return usual * size;
}

std::string short_name(const WeightFormat& format) {
  constexpr std::string_view kElements[] = {"nvfp4", "fp8", "bf16", "fp16", "int4"};
  constexpr std::string_view kScales[] = {"", "", "-bf16", "-f16", "-f32"};
  std::string name(kElements[static_cast<int>(format.element)]);
  if (format == kNvfp4A16Weights) name += "a16";
  if (has_wide_scales(format)) {
    name += format.group_size == 0 ? "row" : format_text("g{}", format.group_size);
  }
  if (format.zero_points) name += "z";
  if (format.element == Element::u4) name += kScales[static_cast<int>(format.scale_type)];
  return name;
}

}  // namespace

bool has_wide_scales(const WeightFormat& format) {
  return format.scale_type != ScaleType::none && format.scale_type != ScaleType::e4m3;
}

int valid_width(const WeightFormat& format, int size_k) {
  if (format.element == Element::u4) return round_up(size_k, kInt4GroupMultiple);
  return round_up(size_k, format.element == Element::e2m1 ? kNvfp4Group : 8);
}

std::string weight_name(const WeightDesc& desc) {
  std::string parts;
  for (const int rows : desc.part_sizes)
    parts += format_text("{}{}", parts.empty() ? "" : "+", rows);
  return format_text("{}-n{}-k{}{}", short_name(desc.format), parts, desc.size_k,
                     desc.interleaved ? "-gated" : "");
}

HostWeight random_weight(const WeightDesc& desc, Random& random) {
  HostWeight weight{desc, {}};
  for (size_t index = 0; index < desc.experts * desc.part_sizes.size(); ++index) {
    const size_t rows = desc.part_sizes[index % desc.part_sizes.size()];
    PartBuilder part(desc, rows);
    const float element_size = fill_randomly(desc, rows, part, random);
    const float gain = random.uniform(0.9F, 1.1F) * (index % 2 == 0 ? 1.5F : 0.7F);
    // The largest inputs saturate.
    const float input_scale = desc.format.activation_bits < 16 ? random.uniform(0.015F, 0.03F) : 1;
    weight.parts.push_back(
        part.finish(gain / element_size / std::sqrt(static_cast<float>(desc.size_k)), input_scale));
  }
  return weight;
}

HostWeight with_bf16_scales(const HostWeight& weight) {
  const WeightDesc& desc = weight.desc;
  HostWeight rounded{desc, {}};
  rounded.desc.format.scale_type = ScaleType::bf16;
  for (const WeightPart& from : weight.parts) {
    const size_t rows = desc.part_sizes[rounded.parts.size()];
    PartBuilder part(rounded.desc, rows);
    std::copy_n(from.values, part.values().size(), part.values().begin());
    std::copy_n(from.zeros, part.zeros().size(), part.zeros().begin());
    for (size_t i = 0; i < rows * groups_per_row(desc.format, desc.size_k); ++i) {
      part.set_wide_scale(i, scale_at(desc.format.scale_type, from.scales, i));
    }
    rounded.parts.push_back(part.finish(from.global_scale, from.input_scale));
  }
  return rounded;
}

HostWeight requantized(const HostWeight& nvfp4) {
  HostWeight weight{nvfp4.desc, {}};
  weight.desc.format = kFp8Weights;
  for (const WeightPart& from : nvfp4.parts) {
    PartBuilder part(weight.desc, weight.desc.part_sizes[weight.parts.size()]);
    for (size_t i = 0; i < part.values().size(); ++i) {
      const float element = e2m1_to_float(from.values[i / 2] >> 4 * (i % 2) & 15);
      part.set(i,
               element * e4m3_to_float(from.scales[i / kNvfp4Group]) / kRequantizedWeightDivisor);
    }
    weight.parts.push_back(part.finish(from.global_scale * kRequantizedWeightDivisor, 1));
  }
  return weight;
}

WeightDesc every_code_desc(const WeightFormat& format) {
  return {format, 256, {format.element == Element::e2m1 ? 16 * 256 : 256}};
}

HostWeight every_code_weight(const WeightFormat& format) {
  const WeightDesc desc = every_code_desc(format);
  PartBuilder part(desc, desc.size_n());
  for (int n = 0; n < desc.size_n(); ++n) {
    for (int k = 0; k < desc.size_k; ++k) {
      const size_t index = n * desc.size_k + k;
      if (format.element == Element::e2m1) {
        part.values()[index / 2] |= (n + k) % 16 << 4 * (k % 2);
        part.scales()[index / kNvfp4Group] = e4m3_number(n / 16 + 61 * (k / kNvfp4Group));
      } else if (format.element == Element::u4) {
        part.values()[index / 2] |= (n + k) % 16 << 4 * (k % 2);
      } else {
        const float shrink = format.element == Element::e4m3 ? 1 : 0x1p-12F;
        part.set(index, shrink * e4m3_to_float(e4m3_number(n + 61 * k)));
      }
    }
    const int groups = has_wide_scales(format) ? groups_per_row(format, desc.size_k) : 0;
    for (int group = 0; group < groups; ++group) {
      const int exponent = (5 * n + n / 16 + 11 * group) % 32 - 24;
      part.set_wide_scale(n * groups + group, std::ldexp((n + group) % 3 == 0 ? -1 : 1, exponent));
      if (format.zero_points) part.zeros()[n * groups + group] = (n / 16 + 3 * group) % 16;
    }
  }
  return {desc, {part.finish(0.25F, format.activation_bits < 16 ? 0.5F : 1)}};
}

}  // namespace nybble::conformance
