// The quantization_config that llm-compressor writes.
#pragma once

#include "checkpoint/quant_config.h"

namespace nybble {

inline constexpr size_t kMaxTargetPatterns = 4096;
inline constexpr int kMaxPatternSteps = 100'000;  // for one pattern on one name

// In the order in which they win. Throws for a scheme that has no reader.
std::vector<FormatRule> compressed_tensors_rules(const Json& config);

}  // namespace nybble
