#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

constexpr const char* kFp8 = R"({"type": "float", "num_bits": 8, "strategy": "tensor"})";
constexpr const char* kNvfp4 =
    R"({"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16})";

class CompressedTensors : public CheckpointFolder {
 protected:
  static std::string group(const char* targets, const char* weights, const char* inputs = "null") {
    return json_object({{"targets", targets}, {"weights", weights}, {"input_activations", inputs}});
  }
  std::string format_of(const std::string& module, const Fields& groups, Fields block = {}) const {
    block.insert(
        {{"quant_method", R"("compressed-tensors")"}, {"config_groups", json_object(groups)}});
    const auto checkpoint = open_dummy(quantized_by(json_object(block)));
    const Role role = module == "model.embed_tokens" ? Role::embedding : Role::projection;
    const QuantConfig& quant = checkpoint->files().quantization;
    return format_name(quant.declared_format(module, role).value_or(kBf16Weights));
  }
};

TEST_F(CompressedTensors, IgnoresWinThenNamesThenSortedPatternsThenClasses) {
  const Fields groups{{"a", group(R"(["Linear"])", kNvfp4)},
                      {"b", group(R"(["re:.*mlp", "x.layers.named", "re:up"])", kNvfp4, kNvfp4)},
                      {"c", group(R"(["re:.*layers"])", kFp8, kFp8)}};
  const Fields expected{{"x.mlp", "NVFP4 W4A4"},          {"x.layers.mlp", "FP8 W8A8"},
                        {"x.layers.named", "NVFP4 W4A4"}, {"x.up", "NVFP4 W4A16"},
                        {"x.layers.0", "BF16"},           {"x.layers.0.child", "FP8 W8A8"},
                        {"x.mlp.gate", "BF16"},           {"model.embed_tokens", "BF16"}};
  for (const auto& [module, format] : expected) {
    EXPECT_EQ(format_of(module, groups, {{"ignore", R"(["x.layers.0", "re:.*gate$"])"}}), format)
        << module;
  }
}

TEST_F(CompressedTensors, ActivationsThatNoKernelQuantizesAlikeStayAt16Bits) {
  for (const char* inputs : {R"({"type": "float", "strategy": "token", "dynamic": true})",
                             R"({"type": "float", "strategy": "tensor", "dynamic": true})",
                             R"({"type": "int", "strategy": "tensor"})"}) {
    EXPECT_EQ(format_of("m", {{"a", group(R"(["m"])", kFp8, inputs)}}), "FP8 W8A16") << inputs;
  }
}

TEST_F(CompressedTensors, WhatHasNoKernelIsRefusedByName) {
  const auto error = [&](const char* targets, const char* weights, const Fields& block = {}) {
    return error_of([&] {
      format_of(std::string(40, 'a'), {{"a", group(targets, weights)}}, block);
    });
  };
  const std::pair<const char*, const char*> schemes[] = {
      {R"({"num_bits": 8, "group_size": 128})", "int8 weights with a scale per group of 128"},
      {R"({"num_bits": 4, "group_size": 16})", "no multiple of 32"},
      {R"({"num_bits": 4, "strategy": "tensor"})", "int4 weights with a scale per tensor"},
      {R"({"type": "float", "group_size": 32})", "float8 weights with a scale per group of 32"},
      {R"({"type": "float", "strategy": "block", "block_structure": [64, 64]})", "128 by 128"},
      {R"({"type": "float", "symmetric": false})", "zero points"}};
  for (const auto& [weights, name] : schemes)
    EXPECT_THAT(error(R"(["Linear"])", weights), Mentions(name));
  EXPECT_THAT(error("[]", kFp8, {{"transform_config", R"({"u": 1})"}}), Mentions("transforms"));
  EXPECT_THAT(error("[]", kFp8, {{"sparsity_config", R"({"format": "sparse-24-bitmask"})"}}),
              Mentions("sparse weights"));
  EXPECT_THAT(error(R"(["re:(q|k"])", kFp8), Mentions("(q|k", "no regular expression"));
  EXPECT_THAT(error(R"(["re:(a|aa)+[bc]"])", kFp8), Mentions("over 100000 steps"));
}

}  // namespace
}  // namespace nybble::testing
