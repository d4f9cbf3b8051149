#include <algorithm>
#include <cmath>
#include <random>

#include "checkpoint_support.h"

namespace nybble::testing {
namespace {

class Quantize : public CheckpointFolder {
 protected:
  // `weights` are exact in BF16.
  WeightPart quantized(const std::vector<float>& weights, int cols) {
    std::vector<Bf16> narrow(weights.size());
    std::transform(weights.begin(), weights.end(), narrow.begin(), to_bf16);
    const int rows = static_cast<int>(weights.size()) / cols;
    const std::string module = "model.layers.0.mlp.up_proj";
    const RawTensor tensor{"BF16", format_text("[{}, {}]", rows, cols), bytes_of(narrow)};
    const auto checkpoint = open_with({{module + ".weight", tensor}}, {}, {.quantize_nvfp4 = true});
    EXPECT_EQ(checkpoint->describe_matrix({module, rows, cols}), kNvfp4A16Weights);
    return checkpoint->read_matrix({module, rows, cols});
  }
};

double block_error(const float* block, double scale) {
  double sum = 0;
  for (int i = 0; i < kNvfp4Group; ++i) {
    double least = INFINITY;
    for (const double level : {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}) {
      least = std::min(least, std::abs(std::abs(block[i]) - level * scale));
    }
    sum += least * least;
  }
  return sum;
}

TEST_F(Quantize, BeatsPlainRoundingAndMatchesAnExhaustiveSearch) {
  std::mt19937 random(3);
  std::student_t_distribution<float> heavy_tailed(5);
  std::vector<float> weights(131 * 528);
  for (float& weight : weights) weight = to_float(to_bf16(0.03F * heavy_tailed(random)));
  const WeightPart part = quantized(weights, 528);
  const std::vector<float> restored = dequantize_nvfp4(part, weights.size());

  double ours = 0;
  double plain = 0;
  double best = 0;
  for (size_t first = 0; first < weights.size(); first += 5 * kNvfp4Group) {
    float largest = 0;
    for (size_t i = first; i < first + kNvfp4Group; ++i) {
      ours += std::pow(restored[i] - weights[i], 2);
      largest = std::max(largest, std::abs(weights[i]));
    }
    const auto error_with = [&](int code) {
      return block_error(&weights[first], e4m3_to_float(code) * part.global_scale);
    };
    plain += error_with(to_e4m3(largest / 6 / part.global_scale));
    double least = INFINITY;
    for (int code = 1; code < 0x7F; ++code) least = std::min(least, error_with(code));
    best += least;
  }
  EXPECT_LT(ours, 0.85 * plain);
  EXPECT_NEAR(ours / best, 1, 0.01);
}

TEST_F(Quantize, KeepsWhatNvfp4HoldsExactly) {
  for (const float size : {0.0F, 1.0F, 0x1p-60F, 0x1p100F}) {
    std::vector<float> weights(3 * kNvfp4Group);  // The last block stays zero.
    for (int code = 0; code < 16; ++code) {
      weights[code] = e2m1_to_float(code) * size;
      weights[16 + code] = e2m1_to_float(15 - code) * size * 0x1p-16F;  // a subnormal scale
    }
    EXPECT_EQ(dequantize_nvfp4(quantized(weights, 16), weights.size()), weights) << size;
  }
}

TEST(QuantizeFixtures, ReadsFp16AndLeavesQuantizedLayersAlone) {
  const fs::path fixtures = source_dir() / "tests/fixtures";
  EXPECT_EQ(count_formats(*open_checkpoint(fixtures / "qwen3-fp8", {.quantize_nvfp4 = true})),
            (FormatCounts{{"FP8 W8A8", 14}, {"BF16", 2}}));
  const auto read = [&](bool quantize) {
    const auto checkpoint =
        open_checkpoint(fixtures / "llama-tied-fp16", {.quantize_nvfp4 = quantize});
    const Matrix matrix{"model.layers.0.self_attn.k_proj", 64, 192};
    EXPECT_EQ(checkpoint->describe_matrix(matrix), quantize ? kNvfp4A16Weights : kF16Weights);
    return read_weights(*checkpoint, matrix);
  };
  const std::vector<float> before = read(false);
  const std::vector<float> after = read(true);
  double error = 0;
  double power = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    error += std::pow(after[i] - before[i], 2);
    power += std::pow(before[i], 2);
  }
  EXPECT_LT(error / power, 0.0075);  // Plain rounding of normal values gives 0.009.
}

}  // namespace
}  // namespace nybble::testing
