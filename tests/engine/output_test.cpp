// The host's share of sampling: penalty tables and streamed text.
#include <cmath>
#include <random>

#include "engine/output_text.h"
#include "engine/sampling/penalty_table.h"
#include "engine/validation.h"
#include "support/test_support.h"

namespace nybble {
namespace {

TEST(PenaltyTable, AllCausesOfATokenMeetInItsLogit) {
  EXPECT_FALSE(has_penalties({}));
  const SamplingParams params{.repetition_penalty = 2, .logit_bias = {{2, 10}, {4, -500}, {5, 0}}};
  PenaltyTable table = make_penalty_table(params, {{1, 2, 1}}, {{2, 3, 2}}, {{3}});
  std::vector<uint32_t> words(6);
  for (const auto& [token, word] : table.words) words[token] = word;
  const auto logits_at = [&](int position) {
    const std::vector<float> raw = {8, 8, 8, -8, 8, 8};
    const SampleSettings settings{.penalties = {.slot = 0,
                                                .presence = 0.5,
                                                .frequency = 0.25,
                                                .repetition = 2,
                                                .min_len = 7,
                                                .position = position}};
    return reference::penalized_logits(
        {.logits = raw.data(),
         .vocab = 6,
         .settings = &settings,
         .penalties = {.words = words.data(), .biases = table.biases.data()}},
        0);
  };
  EXPECT_THAT(logits_at(6), ::testing::ElementsAre(8, 4, 13, -INFINITY, -92, 8));
  EXPECT_EQ(logits_at(7)[3], -16.75);
}

TEST(PenaltyTable, HoldsAnyNumberOfBiasedTokensButNotOfValues) {
  Request request{.prompt = {1}};
  for (Token token = 0; token < 9000; ++token)
    request.params.logit_bias[token] = token % 4096 / 64.0F;
  validate_request(request, 9000, 8);
  request.params.logit_bias[0] = -1;
  EXPECT_THAT(testing::error_of([&] { validate_request(request, 9000, 8); }),
              ::testing::HasSubstr("logit_bias has 4096 different values"));
}

TEST(OutputText, HoldsBackOnlyWhatMayBeginAStopString) {
  OutputText text({"END"}, false);
  EXPECT_EQ(text.push("an E", true), "an ");
  EXPECT_EQ(text.push("N", true), "");
  EXPECT_EQ(text.push("Z \xC3", true), "ENZ ");
  EXPECT_EQ(text.push("\xA9 EN", true), "é ");
  EXPECT_EQ(text.finish(), "EN");
}

TEST(OutputText, AnySplitGivesTheTextUpToTheFirstCompleteStop) {
  std::mt19937 random(1);
  const auto word = [&](size_t letters) {
    std::string text;
    for (size_t i = 0; i < letters; ++i) text += std::array{"a", "b", "é", "語"}[random() % 4];
    return text;
  };
  int stopped = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const std::string whole = word(12);
    const std::vector<std::string> stops = {word(4), word(2 + random() % 2)};
    const bool include_stop = trial % 2 == 0;

    std::string expected = whole;
    size_t matched = 0;
    for (size_t end = 1; end <= whole.size() && matched == 0; ++end) {
      for (const std::string& stop : stops) {
        if (whole.substr(0, end).ends_with(stop)) matched = std::max(matched, stop.size());
      }
      if (matched > 0) expected = whole.substr(0, include_stop ? end : end - matched);
    }

    OutputText text(stops, include_stop);
    std::string joined;
    for (size_t at = 0, size = 0; at < whole.size() && !text.stop_string(); at += size) {
      size = 1 + random() % 6;
      const std::string piece = text.push(whole.substr(at, size), true);
      ASSERT_EQ(piece, to_valid_utf8(piece));
      joined += piece;
    }
    ASSERT_EQ(joined + text.finish(), expected);
    ASSERT_EQ(text.stop_string().value_or("").size(), matched);
    stopped += matched > 0 ? 1 : 0;
  }
  EXPECT_GT(stopped, 400);
}

}  // namespace
}  // namespace nybble
