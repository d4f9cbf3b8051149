#include <cmath>
#include <numeric>

#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

using ::testing::FloatNear;
using ::testing::Gt;
using ::testing::Lt;

TEST(RealConfigs, EveryDummyMatrixOfTheReferenceModelIsReadableToItsEnd) {
  REQUIRE_TEST_DATA();
  const auto checkpoint = open_checkpoint(
      test_data() / "checkpoint-configs/nvidia--Qwen3.6-27B-NVFP4", {.dummy = true});
  for (const Matrix& matrix : model_matrices(*checkpoint)) {
    const int cols = matrix.size_k;
    const HostWeight weight{{checkpoint->describe_matrix(matrix), cols, {matrix.size_n}},
                            {checkpoint->read_matrix(matrix)}};
    const std::vector<double> row = reference::weight_row(weight, matrix.size_n - 1);
    EXPECT_NEAR(std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / cols),
                0.02, 0.003)
        << matrix.module;
  }
}

using Dummy = CheckpointFolder;

TEST_F(Dummy, WeightsAreCentredRepeatableAndDifferentForEachModule) {
  constexpr int kSide = 256;
  const auto grouping = [](const std::string& weights) {
    const std::string group = json_object({{"targets", R"(["Linear"])"}, {"weights", weights}});
    return quantized_by(R"({"quant_method": "compressed-tensors", "config_groups": {"a": )" +
                        group + "}}");
  };
  const std::map<std::string, Fields> configs{
      {"BF16", {}},
      {"FP16", {{"torch_dtype", R"("float16")"}}},
      {"FP8 W8A8", quantized_by(R"({"quant_algo": "FP8"})")},
      {"FP8 W8A16 by row", quantized_by(R"({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"})")},
      {"FP8 W8A16 by 128",
       quantized_by(R"({"quant_method": "fp8", "weight_block_size": [128, 128]})")},
      {"NVFP4 W4A4", quantized_by(R"({"quant_algo": "NVFP4"})")},
      {"MXFP4 W4A16", grouping(R"({"type": "float", "num_bits": 4, "group_size": 32})")},
      {"INT4 W4A16 by 32", grouping(R"({"num_bits": 4, "group_size": 32})")},
      {"INT4 W4A16 by 64",
       quantized_by(R"({"quant_method": "gptq", "group_size": 64, "desc_act": true})")},
      {"INT4 W4A16 by 128", quantized_by(R"({"quant_algo": "W4A16_AWQ"})")},
      {"INT4 W4A16 by 128 with zero points", quantized_by(R"({"quant_method": "awq"})")}};
  for (const auto& config : configs) {
    const auto checkpoint = open_dummy(config.second);
    SCOPED_TRACE(config.first);
    ASSERT_EQ(format_name(checkpoint->describe_matrix({"a", kSide, kSide})), config.first);
    const auto read = [&](const char* module) {
      return read_weights(*checkpoint, {module, kSide, kSide});
    };
    const std::vector<float> a = read("a");
    // A zero point moves its whole group.
    const double spread = config.first.ends_with("zero points") ? 0.07 : 0.02;
    EXPECT_NEAR(std::accumulate(a.begin(), a.end(), 0.0) / a.size(), 0, 4 * spread / kSide);
    EXPECT_NEAR(std::sqrt(std::inner_product(a.begin(), a.end(), a.begin(), 0.0)) / kSide, 0.02,
                0.002);
    EXPECT_TRUE(a == read("a"));
    EXPECT_FALSE(a == read("b"));
  }
}

TEST_F(Dummy, SmallTensorsSuitTheFamily) {
  // As the kernels get them, in the order of the first layer.
  const auto vectors = [&](const Fields& config) {
    const auto checkpoint = open_dummy(config);
    Graph graph(*checkpoint, kBf16Kv);
    record_model(graph);
    std::vector<std::vector<float>> all;
    for (const Vector& vector : graph.vectors()) all.push_back(vector.read(*checkpoint));
    return all;
  };
  const auto near_one = Each(FloatNear(1, 0.11F));
  EXPECT_THAT(vectors({})[0], near_one);
  auto hybrid = vectors({{"model_type", R"("qwen3_5_text")"}});
  // The input's norm, the convolution, the decay rate, dt_bias and the output's norm.
  hybrid.resize(5);
  EXPECT_THAT(hybrid, ElementsAre(near_one, Each(FloatNear(0, 0.5F)), Each(AllOf(Gt(-16), Lt(-1))),
                                  Each(AllOf(Gt(-7), Lt(-2))), near_one));
}

TEST_F(Dummy, QuantizingLeavesTheEmbeddingTheHeadTheGatesAndOddWidths) {
  const auto checkpoint =
      open_dummy({{"model_type", R"("qwen3_5_text")"}, {"intermediate_size", "100"}}, true);
  EXPECT_EQ(count_formats(*checkpoint), (FormatCounts{{"NVFP4 W4A16", 21}, {"BF16", 2 + 6 + 4}}));
  EXPECT_EQ(count_formats(*open_dummy(kSmallExperts, true)),
            (FormatCounts{{"NVFP4 W4A16", 4 * (4 + 9)}, {"BF16", 2 + 4}}));
}

}  // namespace
}  // namespace nybble::testing
