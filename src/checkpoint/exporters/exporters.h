// Each exporter's way to declare its quantization.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/quant_config.h"

namespace nybble {

inline constexpr size_t kMaxPatterns = 4096;
inline constexpr int kMaxPatternSteps = 100'000;  // for one pattern on one name

// `own` is from hf_quant_config.json and `embedded` from config.json. Either may be absent.
QuantConfig read_modelopt(const Json& own, const Json& embedded);
// Its int4 scales have the model's data type.
QuantConfig read_compressed_tensors(const Json& config, ScaleType int4_scales);
QuantConfig read_awq(const Json& config);
// `own` is quantize_config.json, which can be alone in giving the version.
QuantConfig read_gptq(const Json& config, const Json& own);
QuantConfig read_auto_round(const Json& config);
QuantConfig read_fp8(const Json& config);
QuantConfig read_mxfp4_experts(const Json& config);
// Inkling's list, in hf_quant_config.json, of tensors that are stored alike.
QuantConfig read_parameter_groups(const Json& groups);

// What they share.

[[noreturn]] void refuse_format(const Json& value);
std::string upper_case(std::string text);
// Of a name, or of an object in the style of compressed-tensors.
CacheFormat cache_format(const Json& scheme);
// As WeightFormat::group_size, where the config has -1 for whole rows.
int int4_group_size(const Json& size, int fallback);
void expect_four_bits(const Json& bits, const char* method);
void expect_fp8_block(const Json& shape);
void expect_few_patterns(const Json& holder, size_t count);

FormatRule::Test any_linear();  // The embedding is none.
FormatRule::Test named(const std::vector<std::string>& names);
// As Python's re.match: anchored at the start only. Errors name `source`.
FormatRule::Test matching(const std::string& pattern, const Json& source);

}  // namespace nybble
