// The checkpoints in tests/fixtures, against their exporters' own dequantizers.
#include <boost/crc.hpp>
#include <cmath>

#include "base/json.h"
#include "base/parallel.h"
#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

const std::map<std::string, FormatCounts> kFixtures{
    {"llama-nvfp4", {{"NVFP4 W4A4", 14}, {"BF16", 2}}},
    {"llama-tied-fp16", {{"FP16", 15}}},
    {"qwen3-fp8", {{"FP8 W8A8", 14}, {"BF16", 2}}},
    {"qwen3-tied-nvfp4", {{"NVFP4 W4A4", 14}, {"BF16", 1}}},
    {"modelopt-nvfp4-awq", {{"NVFP4 W4A4", 14}, {"BF16", 1}}},
    {"modelopt-int4-awq", {{"INT4 W4A16 by 128", 14}, {"BF16", 1}}},
    {"modelopt-fp8-channel", {{"FP8 W8A16 by row", 14}, {"BF16", 1}}},
    {"modelopt-fp8-block", {{"FP8 W8A16 by 128", 14}, {"BF16", 1}}},
    {"ct-nvfp4", {{"NVFP4 W4A4", 14}, {"BF16", 1}}},
    {"ct-nvfp4a16", {{"NVFP4 W4A16", 14}, {"BF16", 1}}},
    {"ct-fp8", {{"FP8 W8A8", 14}, {"BF16", 1}}},
    {"ct-mixed", {{"NVFP4 W4A4", 3}, {"NVFP4 W4A16", 2}, {"FP8 W8A8", 8}, {"BF16", 3}}},
    {"ct-int4", {{"INT4 W4A16 by 128", 6}, {"INT4 W4A16 by row", 8}, {"BF16", 1}}},
    {"ct-int4-asymmetric",
     {{"INT4 W4A16 by 32 with zero points", 6},
      {"INT4 W4A16 by 64 with zero points", 8},
      {"BF16", 1}}},
    {"ct-fp8-scaled", {{"FP8 W8A16 by 128", 6}, {"FP8 W8A16 by row", 8}, {"BF16", 1}}},
    {"ct-mxfp4", {{"MXFP4 W4A16", 14}, {"BF16", 1}}},
    {"block-fp8", {{"FP8 W8A16 by 128", 14}, {"BF16", 1}}},
    {"awq", {{"INT4 W4A16 by 128 with zero points", 14}, {"FP16", 1}}},
    {"gptq", {{"INT4 W4A16 by 128", 14}, {"FP16", 1}}},
    {"gptq-act-order", {{"INT4 W4A16 by 32 with zero points", 14}, {"FP16", 1}}},
    {"gptq-v2", {{"INT4 W4A16 by 64 with zero points", 14}, {"FP16", 1}}},
    {"auto-round", {{"INT4 W4A16 by 64", 12}, {"INT4 W4A16 by 32", 2}, {"FP16", 2}}},
    {"auto-round-asymmetric", {{"INT4 W4A16 by 64 with zero points", 14}, {"FP16", 1}}},
    {"auto-round-awq", {{"INT4 W4A16 by 64 with zero points", 14}, {"FP16", 1}}},
    {"qwen2", {{"BF16", 15}}},
    {"qwen2-yarn", {{"NVFP4 W4A4", 14}, {"BF16", 1}}},
    {"mistral", {{"NVFP4 W4A4", 14}, {"BF16", 2}}},
    {"qwen3-nvfp4", {{"NVFP4 W4A4", 14}, {"BF16", 1}}},
    {"qwen35-nvfp4", {{"NVFP4 W4A4", 13}, {"BF16", 4}}},
    {"qwen3-moe-nvfp4", {{"NVFP4 W4A4", 12 + 3 + 36}, {"BF16", 4}}},
    {"qwen35-moe-modelopt", {{"NVFP4 W4A16", 42 + 1}, {"FP8 W8A8", 7}, {"BF16", 7}}},
    {"qwen35-moe-awq", {{"INT4 W4A16 by 64 with zero points", 36}, {"FP16", 2 + 14 + 15 + 18}}}};

void expect_weights(std::vector<float> weights, const Json& expected) {
  if (expected["sum"].present()) {
    double sum = 0;
    for (size_t i = 0; i < weights.size(); ++i) sum += weights[i] * std::cos(i);
    EXPECT_NEAR(sum, expected["sum"].number(-1e3, 1e3), 1e-5);
    return;
  }
  for (float& weight : weights) weight += 0.0F;  // -0 becomes 0
  boost::crc_32_type crc;
  crc.process_bytes(weights.data(), weights.size() * sizeof(float));
  EXPECT_EQ(crc.checksum(), expected["crc32"].integer(0, UINT32_MAX));
}

class Exported : public ::testing::TestWithParam<std::pair<const std::string, FormatCounts>> {
 protected:
  const std::string& name_ = GetParam().first;
  fs::path folder_ = source_dir() / "tests/fixtures" / name_;
  std::unique_ptr<Checkpoint> checkpoint_ = open_checkpoint(folder_);
};

TEST_P(Exported, ConfigsAloneGiveTheFormatsOfTheTensors) {
  EXPECT_EQ(count_formats(*checkpoint_), GetParam().second);
  EXPECT_EQ(count_formats(*open_checkpoint(folder_, {.dummy = true})), GetParam().second);
}

TEST_P(Exported, WeightsAndScalesEqualThoseOfTheExporter) {
  const Json expected = Json::read_if_exists(folder_ / "dequantized.json");
  const std::vector<Matrix> matrices = model_matrices(*checkpoint_);
  run_in_parallel(matrices.size(), 4, [&](size_t i) {
    const std::string& module = matrices[i].module;
    SCOPED_TRACE(module);
    expect_weights(read_weights(*checkpoint_, matrices[i]), expected[module]);
    if (checkpoint_->describe_matrix(matrices[i]).activation_bits == 16) return;
    EXPECT_FLOAT_EQ(checkpoint_->read_matrix(matrices[i]).input_scale,
                    expected[module]["input_scale"].number(0, 1));
  });

  const std::string attention = checkpoint_->files().prefix + "layers.1.self_attn";
  const KvScales scales = checkpoint_->read_kv_scales(attention).value_or(KvScales{});
  EXPECT_EQ(scales.key, expected[attention]["k_scale"].number_or(0, 0, 1));
  EXPECT_EQ(scales.value, expected[attention]["v_scale"].number_or(0, 0, 1));
  EXPECT_EQ(checkpoint_->files().quantization.cache == CacheFormat::fp8,
            name_ == "llama-nvfp4" || name_ == "ct-nvfp4" || name_ == "qwen35-moe-modelopt");
}

INSTANTIATE_TEST_SUITE_P(All, Exported, ::testing::ValuesIn(kFixtures), [](const auto& info) {
  std::string name = info.param.first;
  std::replace(name.begin(), name.end(), '-', '_');
  return name;
});

}  // namespace
}  // namespace nybble::testing
