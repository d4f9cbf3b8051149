// Weights for the embed and linear cases.
#pragma once

#include <string>

#include "conformance/random.h"
#include "core/weight.h"

namespace nybble::conformance {

inline constexpr WeightFormat kEveryFormat[] = {kNvfp4A16Weights, kNvfp4Weights, kFp8Weights,
                                                kBf16Weights, kF16Weights};

// Such as "nvfp4a16-n48+48-k528-gated".
std::string weight_name(const WeightDesc& desc);

// Each part has its own multiplier and input scale, and an x of size 1 gives outputs near 1.
HostWeight random_weight(const WeightDesc& desc, Random& random);

// The shape in which each column of every_code_weight holds every FP4 code with every scale, or
// every E4M3 code, but for NaNs. A 16-bit format gets the E4M3 numbers, scaled so that some are
// FP16 subnormals. Its multiplier and input scale are powers of two.
WeightDesc every_code_desc(const WeightFormat& format);
HostWeight every_code_weight(const WeightFormat& format);

// As a kernel that requantizes sees it.
HostWeight requantized(const HostWeight& nvfp4);

}  // namespace nybble::conformance
