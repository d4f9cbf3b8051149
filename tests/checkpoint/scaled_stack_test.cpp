// Stacks of experts in NVFP4 and MXFP8, and the config that declares them.
#include <cmath>

#include "checkpoint/checkpoint_support.h"

namespace nybble::testing {
namespace {

class ScaledStack : public CheckpointFolder {
 protected:
  // The second of two experts.
  std::vector<float> read(const RawTensors& tensors, int rows, int cols) {
    const StackSlice place{"w", 2, 1, 1, 0, StackLayout::scaled};
    return read_weights(*open_with(tensors),
                        {.module = "experts.1.w", .size_n = rows, .size_k = cols, .stack = place});
  }
};

TEST_F(ScaledStack, Nvfp4TakesEachExpertsOwnFactor) {
  // 0.5 and -6 in turn, with scales of 1 and then 2.
  const RawTensors good{{"w", {"U8", "[2, 1, 16]", std::string(32, '\xF1')}},
                        {"w_scale", {"F8_E4M3", "[2, 1, 2]", "\x50\x50\x38\x40"}},
                        {"w_amax", {"F32", "[2]", bytes_of<float>({100, 12})}},
                        {"w_outer_scale_denominator", {"F32", "[1]", bytes_of<float>({4})}}};
  const std::vector<float> weights = read(good, 1, 32);
  EXPECT_THAT((std::vector{weights[0], weights[1], weights[31]}), ElementsAre(1.5, -18, -36));

  const auto error_with = [&](const char* name, const std::optional<RawTensor>& tensor) {
    RawTensors bad = good;
    bad.erase(name);
    if (tensor) bad[name] = *tensor;
    return error_of([&] { read(bad, 1, 32); });
  };
  EXPECT_THAT(error_with("w_amax", {}), Mentions("w_amax is missing"));
  EXPECT_THAT(error_with("w_amax", scalar(1)), Mentions("w_amax", "[2]"));
  EXPECT_THAT(error_with("w_amax", RawTensor{"F32", "[2]", bytes_of<float>({1, NAN})}),
              Mentions("w_amax (expert 1)"));
  EXPECT_THAT(error_with("w_outer_scale_denominator", scalar(0)), Mentions("denominator"));
  EXPECT_THAT(error_with("w_scale", RawTensor{"U8", "[2, 1, 2]", "1234"}),
              Mentions("neither NVFP4 nor MXFP8"));
}

TEST_F(ScaledStack, Mxfp8ChangesOnlyWhatBecomesSubnormal) {
  // A row has a whole group and a short one. Its third block is zeros, at a scale that would crush
  // the others. Between them, the rows have every code in each other block.
  constexpr int kRows = 8;
  constexpr int kCols = 160;
  const std::vector<uint8_t> exponents{120, 117, 200, 95, 101};
  std::string codes(size_t{2} * kRows * kCols, 0);
  std::string scales;
  for (int row = 0; row < 2 * kRows; ++row) scales += bytes_of(exponents);
  const auto code_at = [](int i) {
    const int code = i / kCols * 32 + i % 32;
    return i % kCols / 32 == 2 || (code & 0x7F) == 0x7F ? 0 : code;
  };
  for (int i = 0; i < kRows * kCols; ++i) codes[kRows * kCols + i] = static_cast<char>(code_at(i));
  RawTensors tensors{{"w", {"F8_E4M3", "[2, 8, 160]", codes}},
                     {"w_scale", {"U8", "[2, 8, 5]", scales}}};

  const std::vector<float> weights = read(tensors, kRows, kCols);
  for (int i = 0; i < kRows * kCols; ++i) {
    const int block = i % kCols / 32;
    const float exact = std::ldexp(e4m3_to_float(code_at(i)), exponents[block] - 127);
    const float scale = std::ldexp(1.0F, exponents[block < 4 ? 0 : 4] - 127);
    const bool is_exact = block % 4 == 0 || std::abs(exact) >= 0x1p-6F * scale;
    ASSERT_NEAR(weights[i], exact, is_exact ? 0 : 0x1p-10F * scale) << i;
  }

  tensors["w_scale"].bytes[41] = '\xFF';
  EXPECT_THAT(error_of([&] { read(tensors, kRows, kCols); }),
              Mentions("w_scale (expert 1)", "NaN"));
  tensors["w_scale"].bytes[41] = '\x87';
  EXPECT_THAT(error_of([&] { read(tensors, kRows, kCols); }), Mentions("w_scale", "256"));
}

TEST_F(ScaledStack, ParameterGroupsDeclareALayersExperts) {
  write("hf_quant_config.json", R"({"quant_method": "inkling2", "model": {"parameter_groups": [
      {"weight_transform": "cast", "tensors": ["model.llm.embed.weight"]},
      {"weight_transform": "nvfp4_nearest", "tensors": ["model.llm.layers.0.mlp.experts.w2_weight"]},
      {"weight_transform": "mxfp8_nearest", "tensors": ["model.llm.layers.1.mlp.experts.w2_weight"]},
      {"weight_transform": "int2", "tensors": ["model.llm.layers.2.mlp.experts.w2_weight"]}]}})");
  const auto checkpoint = open_dummy({});
  const auto format = [&](int layer) {
    return checkpoint->describe_matrix(
        {format_text("model.llm.layers.{}.mlp.experts.5.w2_weight", layer), 8, 32});
  };
  EXPECT_EQ(format(0), kNvfp4A16Weights);
  EXPECT_EQ(format(1), scaled_fp8_weights(kFp8Block));
  EXPECT_THAT(error_of([&] { format(2); }), Mentions("weight_transform", "int2"));
  EXPECT_EQ(format(3), kBf16Weights);
}

}  // namespace
}  // namespace nybble::testing
