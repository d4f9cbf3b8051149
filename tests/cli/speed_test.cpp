#include "cli/speed.h"

#include "support/test_support.h"

namespace nybble::cli {
namespace {

constexpr DeviceLimits kLimits{.read_bytes_per_second = 1000, .bf16_flops = 100, .fp8_flops = 200};

// Appends `steps` steps, in each of which the first `sequences` get a token.
void add_steps(std::vector<TokenEvent>& events, int steps, size_t sequences, double seconds_each) {
  for (int step = 0; step < steps; ++step) {
    const double now = (events.empty() ? 0 : events.back().seconds) + seconds_each;
    for (size_t sequence = 0; sequence < sequences; ++sequence)
      events.push_back({sequence, now, 1});
  }
}

TEST(Speed, DecodeIsBoundByReadsOrByMatrixWork) {
  ModelWork work{
      .weight_bytes_per_step = 400, .state_bytes_per_sequence = 16, .kv_bytes_per_token = 3};
  EXPECT_DOUBLE_EQ(decode_limit(work, kLimits, 2, 10), 2 / 0.5);  // 400 + 2 * (16 + 4 + 30) bytes
  work.bf16_flops_per_token = 100;
  EXPECT_DOUBLE_EQ(decode_limit(work, kLimits, 2, 10), 1);
}

TEST(Speed, PrefillCountsEachMatrixUnitAndCausalPairs) {
  ModelWork work{
      .bf16_flops_per_token = 50, .fp8_flops_per_token = 100, .attention_flops_per_pair = 10};
  EXPECT_DOUBLE_EQ(prefill_limit(work, kLimits, 4, 4), 4 / (2.0 + 2.0 + 1.0));
  work.weight_bytes_per_step = 4000;
  EXPECT_DOUBLE_EQ(prefill_limit(work, kLimits, 4, 3), 4 / 8.0);  // two steps
}

TEST(Speed, AWindowBoundsThePairsAndTheReads) {
  const ModelWork work{.kv_bytes_per_token = 30,
                       .attention_flops_per_pair = 0.5,
                       .limited_attention = {{2, 0.25, 20}}};
  EXPECT_DOUBLE_EQ(decode_limit(work, kLimits, 1, 10), 1 / 0.14);  // 10 * 10 + 2 * 20 bytes
  // 1 + 2 + 3 + 4 pairs in the full layers, and 1 + 2 + 2 + 2 in the window.
  EXPECT_DOUBLE_EQ(prefill_limit(work, kLimits, 4, 4), 4 / (17 * 0.25 / 100));
}

TEST(Speed, Fp4WorkRunsAtTheFp4Rate) {
  DeviceLimits limits = kLimits;
  limits.fp4_flops = 800;
  EXPECT_DOUBLE_EQ(prefill_limit({.fp4_flops_per_token = 3 * 200}, limits, 4, 4), 4 / 3.0);
}

TEST(Speed, AStepReadsOnlyTheExpertsThatItsTokensChoose) {
  const ModelWork work{.weight_bytes_per_step = 100, .routed_expert_bytes = 1600, .route = {8, 2}};
  EXPECT_DOUBLE_EQ(decode_limit(work, kLimits, 1, 0), 1 / 0.5);  // a quarter of them
  EXPECT_DOUBLE_EQ(decode_limit(work, kLimits, 2, 0), 2 / 0.8);  // 9 in 16 stay unread
  EXPECT_DOUBLE_EQ(prefill_limit(work, kLimits, 1001, 1000), 1001 / (1.7 + 0.5));
}

TEST(Speed, OnlyWarmStepsOfAllSequencesCount) {
  std::vector<TokenEvent> events;
  add_steps(events, 40, 2, 0.001);                 // The third still prefills.
  add_steps(events, 1 + kStepsPerWindow, 3, 9.0);  // Its first token, and the warm-up.
  EXPECT_FALSE(steady_decode(events, 3).has_value());
  add_steps(events, 2 * kStepsPerWindow, 3, 0.5);
  add_steps(events, kStepsPerWindow, 3, 7.0);  // A stall, which the median ignores.
  for (int step = 0; step < 99; ++step) events.push_back({2, events.back().seconds + 0.001, 1});

  const SteadyDecode steady = steady_decode(events, 3).value_or(SteadyDecode{});
  EXPECT_NEAR(steady.tokens_per_second, 6.0, 1e-9);
  EXPECT_NEAR(steady.generated, 80 / 3.0 + 1 + 2.5 * kStepsPerWindow, 1e-9);
}

TEST(Speed, SequencesThatTakeTurnsAreNotSteady) {
  std::vector<TokenEvent> events;
  add_steps(events, 50, 1, 1.0);
  for (int step = 0; step < 50; ++step) events.push_back({1, 51.0 + step, 1});
  EXPECT_FALSE(steady_decode(events, 2).has_value());
}

}  // namespace
}  // namespace nybble::cli
