// Examples small enough to work out on paper.
#include "ops/ops.h"

#include <cmath>
#include <numbers>

#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::DoubleNear;
using ::testing::Pointwise;

std::vector<Bf16> bf16(std::vector<float> values, size_t count) {
  values.resize(count);
  std::vector<Bf16> narrow(count);
  std::transform(values.begin(), values.end(), narrow.begin(), to_bf16);
  return narrow;
}

TEST(Reference, DecodesNvfp4LowNibbleFirstWithEachPartsGlobalScale) {
  const uint8_t values[16] = {0xF1, 0, 0, 0, 0, 0, 0, 0, 0x05};  // 0.5, -6, ...; 3, ...
  const uint8_t scales[2] = {0x40, 0x01};                        // 2 and 2^-9
  const HostWeight weight{{kNvfp4Weights, 32, {1, 1}},
                          {{values, scales, 1.0F}, {values, scales, 512.0F}}};
  const std::vector<double> row = reference::weight_row(weight, 1);
  EXPECT_THAT((std::vector{row[0], row[1], row[16], row[17]}), ElementsAre(512, -6144, 3, 0));

  std::vector<double> x(32);
  x[0] = 5;
  x[1] = 1;
  const reference::Sum y = reference::linear(weight, x)[0];
  EXPECT_EQ(y.value, 5 - 12);
  EXPECT_EQ(y.spread, 13);
}

TEST(Reference, DecodesInt4WithAZeroPointAndAShortLastGroup) {
  uint8_t values[48] = {0xF1};
  values[32] = 0x09;
  const uint8_t scales[4] = {0x00, 0x40, 0x00, 0xB8};  // 2 and -0.5 in FP16
  const uint8_t zeros[2] = {3, 15};
  HostWeight weight{{int4_weights(ScaleType::f16, 64, true), 96, {1}},
                    {{.values = values, .scales = scales, .zeros = zeros}}};
  std::vector<double> row = reference::weight_row(weight, 0);
  EXPECT_THAT((std::vector{row[0], row[1], row[63], row[64], row[95]}),
              ElementsAre(-4, 24, -6, 3, 7.5));
  weight.desc.format = int4_weights(ScaleType::f16, 0, false);
  row = reference::weight_row(weight, 0);
  EXPECT_THAT((std::vector{row[0], row[1], row[64]}), ElementsAre(-14, 14, 2));
}

TEST(Reference, ActivationsAgreeWithTheirDefinitions) {
  using reference::activate;
  EXPECT_EQ(activate(Activation::relu2, -3), 0);
  EXPECT_EQ(activate(Activation::relu2, 3), 9);
  EXPECT_NEAR(activate(Activation::geglu, 1), 0.841192, 1e-6);
  // tanh(ln 3) is 0.8, and sigmoid(4 ln 3) is 81 / 82.
  EXPECT_NEAR(activate(Activation::capped_swiglu, 4 * std::log(3)), 3.2 * 81 / 82, 1e-12);
  EXPECT_NEAR(reference::activate_up(Activation::capped_swiglu, -25 * std::log(3)), -20, 1e-12);
  EXPECT_NEAR(activate(Activation::clamped_swiglu, 1), 0.845796, 1e-6);
  EXPECT_NEAR(activate(Activation::clamped_swiglu, 50), 7, 1e-4);
  EXPECT_NEAR(activate(Activation::clamped_swiglu, -50), 0, 1e-30);
  EXPECT_EQ(reference::activate_up(Activation::clamped_swiglu, -9), -6);
  EXPECT_EQ(reference::activate_up(Activation::clamped_swiglu, 9), 8);
}

TEST(Reference, ASigmoidRoutersBiasChoosesAndDoesNotWeigh) {
  const float logits[] = {std::log(3.0F), 0, -std::log(3.0F)};  // 0.75, 0.5 and 0.25
  const float bias[] = {0, 0, 0.6F};
  const reference::Choices choices = reference::choose_experts({.shape = {3, 2, false, true, true},
                                                                .logits = logits,
                                                                .num_tokens = 1,
                                                                .bias = bias,
                                                                .scale = 2});
  EXPECT_THAT(choices.experts, ElementsAre(2, 0));
  EXPECT_THAT(choices.topk_weights, Pointwise(DoubleNear(1e-7), {0.5, 1.5}));
}

TEST(Reference, RoutesToTheLargestLogitsAndSortsByExpert) {
  const float ln3 = std::log(3.0F);
  const float logits[] = {0, ln3, 0, 0, /* the second token: */ ln3, 0, ln3, ln3};
  RouteShape shape{3, 2, true};
  const reference::Choices choices = reference::choose_experts({shape, logits, 4, 2});
  EXPECT_THAT(choices.experts, ElementsAre(1, 0, 3, 0, 2, 3));
  EXPECT_THAT(choices.topk_weights, Pointwise(DoubleNear(1e-7), {0.75, 0.25, 0.5, 0.5, 0.5, 0.75}));

  const reference::Assignments sorted = reference::sort_assignments(shape, choices.experts);
  EXPECT_THAT(sorted.inverse_permutation, ElementsAre(2, 0, 4, 1, 3, 5));
  EXPECT_THAT(sorted.sorted_token_ids, ElementsAre(0, 1, 0, 1, 0, 1));
  EXPECT_THAT(sorted.expert_tiles, ElementsAre(FieldsAre(0, 0, 2), FieldsAre(1, 2, 1),
                                               FieldsAre(2, 3, 1), FieldsAre(3, 4, 2)));
  EXPECT_THAT(reference::sort_assignments({2, 1}, std::vector(65, 1)).expert_tiles,
              ElementsAre(FieldsAre(1, 0, 64), FieldsAre(1, 64, 1), FieldsAre(0, 0, 0)));

  shape.renormalized = false;
  EXPECT_THAT(reference::choose_experts({shape, logits, 4, 1}).topk_weights,
              Pointwise(DoubleNear(1e-7), {0.6, 0.2, 0.5}));
}

TEST(Reference, NormalizesTheGatheredRow) {
  const float residual[] = {9, 9, 1, 7};
  const float weight[] = {10, -1};
  const int32_t gather = 1;
  EXPECT_THAT(reference::norm({residual, &gather, weight, 75, 1, 2, nullptr, 2}),
              Pointwise(DoubleNear(1e-12), {1.0, -0.7}));
}

TEST(Reference, RotatesElementJWithElementJPlusHalf) {
  const AttentionShape shape{1, 1, 8, 4};
  std::vector<Bf16> qkv = bf16({1, 2, 3, 4, 5}, shape.width());
  const int32_t position = 2;
  const float frequencies[] = {std::numbers::pi_v<float> / 4, 0};
  const auto x =
      reference::rope({shape, qkv.data(), shape.width(), 1, &position, nullptr, frequencies});
  EXPECT_THAT((std::vector{x[0].value, x[1].value, x[2].value, x[3].value, x[4].value}),
              Pointwise(DoubleNear(1e-6), {-3.0, 2.0, 1.0, 4.0, 5.0}));
}

TEST(Reference, AttendsCausallyAndGates) {
  const AttentionShape shape{1, 1, 16, 0, true};
  std::vector<Bf16> qkv = bf16({}, 2 * shape.width());
  qkv[0] = qkv[shape.width()] = to_bf16(4);
  std::vector<Bf16> keys = bf16({}, shape.block_elements());
  std::vector<Bf16> values = bf16({2}, shape.block_elements());
  keys[16] = to_bf16(1);
  values[16] = to_bf16(6);
  const SequenceSpan span{0, 2, 0, 0, 0};
  const int32_t page = 0;
  const auto out = reference::attention(
      {shape, {&span, &page, 1, 0, 2, 2}, qkv.data(), shape.width(), {keys.data(), values.data()}});
  EXPECT_DOUBLE_EQ(out[0].value, 1);
  EXPECT_DOUBLE_EQ(out[16].value, (2 + 6 * std::numbers::e) / (1 + std::numbers::e) / 2);
}

TEST(Reference, MixesEachRunByHadamardsMatrix) {
  EXPECT_THAT(reference::hadamard({1, 2, 3, 4, 0, 2, 0, 0}, 4),
              Pointwise(DoubleNear(1e-12), {5.0, -1.0, -2.0, 0.0, 1.0, -1.0, 1.0, -1.0}));
}

// Element 274 is the third of the second chunk's third word, and 279 its last.
TEST(Reference, ReadsAnNvfp4Cache) {
  uint8_t cache[288] = {};
  cache[144 + 8] = 0x28;        // bits 5 and 3: 3
  cache[144 + 11] = 0x2C;       // bits 11, 10 and 13 of the high half: -3
  cache[144 + 128 + 1] = 0xEC;  // 1.5 * 2^(29 - 30)
  for (size_t index = 0; index < 512; ++index) {
    const double expected = index == 274 ? 2.25 : index == 279 ? -2.25 : 0;
    EXPECT_EQ(reference::cached_element(kNvfp4Kv, cache, index), expected) << index;
  }
  EXPECT_EQ(kNvfp4Kv.block_bytes(4, 256), 4 * kKvBlockTokens * 256 * 4.5 / 8);
}

// With one key, the state's row moves towards the value: S = S/2 + (v - S/2)/2 at each step.
TEST(Reference, DeltaRuleDecaysAndThenCorrects) {
  const DeltaShape shape{1, 1};
  std::vector<Bf16> qkvz = bf16({}, 2 * shape.width());
  for (const int row : {0, shape.width()}) {
    for (const int column :
         {0, shape.key_column(), shape.value_column() + 1, shape.channels() + 1}) {
      qkvz[row + column] = to_bf16(64);  // silu(64) is 64
    }
  }
  std::vector<float> taps(shape.conv_slot_elements());
  for (size_t i = kConvWidth - 1; i < taps.size(); i += kConvWidth) taps[i] = 1;
  const std::vector<float> zeros(16);
  const std::vector<float> ones(kDeltaHeadDim, 1);
  const float rate = -1;  // softplus(0) is ln 2
  const SequenceSpan span{0, 2, 0, 0, 0};
  const auto result = reference::gated_delta({shape,
                                              {&span, nullptr, 1, 0, 2, 2},
                                              qkvz.data(),
                                              shape.width(),
                                              zeros.data(),
                                              8,
                                              taps.data(),
                                              &rate,
                                              zeros.data(),
                                              ones.data(),
                                              0});
  EXPECT_NEAR(result.state[1].value, 40, 1e-6);
  EXPECT_EQ(result.state[kDeltaHeadDim].value, 0);
  EXPECT_NEAR(result.out[kDeltaHeadDim + 1].value, 64 * std::sqrt(128.0), 1e-6);
}

TEST(Reference, FiltersApplyInTurnAndKeepTies) {
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.2F),
                                     std::log(0.05F)};
  const auto lowest = [&](SampleSettings settings) {
    settings.temperature = 1;
    return std::exp(reference::lowest_kept_logit(logits, settings));
  };
  EXPECT_NEAR(lowest({}), 0.05, 1e-6);
  EXPECT_NEAR(lowest({.min_p = 0.2F}), 0.1, 1e-6);
  EXPECT_NEAR(lowest({.top_p = 0.45F}), 0.2, 1e-6);
  EXPECT_NEAR(lowest({.top_p = 0.45F, .top_k = 2}), 0.4, 1e-6);
  EXPECT_NEAR(lowest({.top_p = 0.55F, .top_k = 2}), 0.2, 1e-6);
}

TEST(Reference, SamplesInProportionAndReportsTheLogitsAsTheyCame) {
  float logits[] = {std::log(0.5F), std::log(0.125F), std::log(0.375F)};
  const uint32_t mask = 0b110;
  SampleSettings settings{.temperature = 1, .top_count = 1, .mask = 0};
  int wins[3] = {};
  for (int draw = 0; draw < 4000; ++draw) {
    settings.seed = mix_bits(1, draw);
    const SampleResult result = reference::sample({logits, 3, 1, 3, &settings, nullptr, &mask}, 0);
    ++wins[result.token];
    ASSERT_EQ(result.top_tokens[0], 0);
    ASSERT_EQ(result.rank, result.token == 1 ? 3 : 2);
    ASSERT_NEAR(result.logprob, logits[result.token], 1e-6);
  }
  EXPECT_EQ(wins[0], 0);
  EXPECT_NEAR(wins[1], 1000, 110);  // four standard deviations
}

}  // namespace
}  // namespace nybble
