// Weights for the cases of embed, linear and expert_linear.
#pragma once

#include <string>

#include "base/weight.h"
#include "kernels/selftest/random.h"

namespace nybble::conformance {

inline constexpr WeightFormat kEveryFormat[] = {kNvfp4A16Weights, kNvfp4Weights, kFp8Weights,
                                                kBf16Weights, kF16Weights};

// The formats with 16- or 32-bit scales. Embedding tables do not come in them.
inline constexpr WeightFormat kAwqWeights = int4_weights(ScaleType::f16, 128, true);
inline constexpr WeightFormat kInt4By32Weights = int4_weights(ScaleType::bf16, 32, false);
inline constexpr WeightFormat kBlockFp8Weights = scaled_fp8_weights(128);
inline constexpr WeightFormat kScaledFormats[] = {kAwqWeights,
                                                  kInt4By32Weights,
                                                  int4_weights(ScaleType::bf16, 64, true),
                                                  int4_weights(ScaleType::f16, 0, false),
                                                  int4_weights(ScaleType::f32, 96, true),
                                                  kBlockFp8Weights,
                                                  scaled_fp8_weights(0)};

bool has_wide_scales(const WeightFormat& format);

// The smallest width from `size_k` up that the format can have.
int valid_width(const WeightFormat& format, int size_k);

// Such as "nvfp4a16-n48+48-k528-gated" or "int4g128z-f16-n48-k512".
std::string weight_name(const WeightDesc& desc);

// Each part has its own global scale and input scale, and an x of size 1 gives outputs near 1.
HostWeight random_weight(const WeightDesc& desc, Random& random);

// The shape in which each column of every_code_weight holds every FP4 code with every scale, or
// every E4M3 code, but for NaNs. A 16-bit format gets the E4M3 numbers, scaled so that some are
// FP16 subnormals. Int4 has every code with every zero point. Wide scales, of either sign, are the
// powers of two from 2^-24 to 2^7. The global scale and the input scale are powers of two too.
WeightDesc every_code_desc(const WeightFormat& format);
HostWeight every_code_weight(const WeightFormat& format);

// With its wide scales rounded to BF16.
HostWeight with_bf16_scales(const HostWeight& weight);

// As a kernel that requantizes sees it.
HostWeight requantized(const HostWeight& nvfp4);

}  // namespace nybble::conformance
