// The host's share of sampling: logit edits and streamed text.
#include <cmath>
#include <random>

#include "engine/output_text.h"
#include "engine/sampling/logit_edits.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using ::testing::FieldsAre;
using ::testing::UnorderedElementsAre;

std::vector<LogitEdit> list(const LogitEdits& edits) {
  return {edits.edits().begin(), edits.edits().end()};
}

TEST(LogitEdits, NeutralSettingsNeedNone) {
  LogitEdits edits({}, std::vector<Token>{1, 2});
  edits.add_output(3);
  EXPECT_TRUE(edits.edits().empty());
}

TEST(LogitEdits, AllCausesOfATokenMeetInOneEdit) {
  const SamplingParams params{.presence_penalty = 0.5,
                              .frequency_penalty = 0.25,
                              .repetition_penalty = 2,
                              .logit_bias = {{2, 10}, {4, -500}}};
  LogitEdits edits(params, std::vector<Token>{1, 2, 1});
  for (const Token token : {2, 3, 2}) edits.add_output(token);
  edits.set_banned(3, true);
  EXPECT_THAT(list(edits), UnorderedElementsAre(FieldsAre(1, 2, 0), FieldsAre(2, 2, 9),
                                                FieldsAre(3, 2, -INFINITY), FieldsAre(4, 1, -100)));
  edits.set_banned(3, false);
  EXPECT_THAT(list(edits), ::testing::Contains(FieldsAre(3, 2, -0.75)));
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
