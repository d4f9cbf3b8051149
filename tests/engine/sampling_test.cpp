// SamplingParams, end to end.
#include <cmath>
#include <limits>
#include <set>

#include "engine/fixture_text.h"
#include "engine/harness.h"

namespace nybble::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Sampling : public ::testing::Test {
 protected:
  static Request forcing(Token token, int max_tokens) {
    Request request = greedy({1, 2, 3}, max_tokens);
    request.params.ignore_eos = false;
    request.params.logit_bias = {{token, 100}};
    return request;
  }

  TinyHybrid model_;
  Engine engine_{model_.options()};
};

TEST_F(Sampling, DummyWeightsNeedNoTokenizer) {
  const RequestOutput result = run(engine_, greedy({1, 2}, 3));
  EXPECT_EQ(result.tokens.size(), 3);
  EXPECT_EQ(result.text, "");
  EXPECT_EQ(result.finish, FinishReason::length);
}

TEST_F(Sampling, EndTokensStopUnlessIgnoredOrTooEarly) {
  constexpr Token kEnd = TinyHybrid::kEndToken;
  Request request = forcing(kEnd, 5);
  RequestOutput result = run(engine_, request);
  EXPECT_THAT(result.tokens, ElementsAre(kEnd));
  EXPECT_EQ(result.finish, FinishReason::stop);
  EXPECT_EQ(result.stop_token, std::nullopt);

  request.params.min_tokens = 2;
  const auto other = ::testing::Ne(kEnd);
  EXPECT_THAT(run(engine_, request).tokens, ElementsAre(other, other, kEnd));

  request.params.ignore_eos = true;
  result = run(engine_, request);
  EXPECT_THAT(result.tokens, AllOf(::testing::SizeIs(5), Each(kEnd)));
  EXPECT_EQ(result.finish, FinishReason::length);
}

TEST_F(Sampling, AStopTokenIsReported) {
  Request request = forcing(30, 5);
  request.params.stop_token_ids = {30};
  const RequestOutput result = run(engine_, request);
  EXPECT_THAT(result.tokens, ElementsAre(30));
  EXPECT_EQ(result.stop_token, 30);
}

TEST_F(Sampling, WithoutMaxTokensItRunsToTheEndOfTheContext) {
  Request request = greedy(random_prompt(250, 1), 0);
  request.params.max_tokens.reset();
  EXPECT_EQ(run(engine_, request).tokens.size(), 6);
}

TEST_F(Sampling, ScoringAnOutputGivesTheLogprobsThatItCameWith) {
  Request request = greedy(random_prompt(9, 1), 8);
  request.params.frequency_penalty = 2;
  const RequestOutput output = run(engine_, request);
  request.prompt.insert(request.prompt.end(), output.tokens.begin(), output.tokens.end());
  request.params.max_tokens = 0;
  request.params.prompt_logprobs = 2;
  RequestOutput scored = run(engine_, request);
  ASSERT_EQ(scored.prompt_logprobs.size(), 16);
  EXPECT_THAT(scored.tokens, ElementsAre());
  scored.logprobs.assign(scored.prompt_logprobs.begin() + 8, scored.prompt_logprobs.end());
  scored.prompt_logprobs.clear();
  scored.tokens = output.tokens;
  expect_identical(scored, output);
}

// Dummy logits lie well within 2 of each other, so a penalty of 2 forbids a repeat.
TEST_F(Sampling, PenaltiesReachTheDevice) {
  Request request = greedy({1}, 60);
  const auto distinct = [&] {
    const std::vector<Token> tokens = run(engine_, request).tokens;
    return std::set<Token>(tokens.begin(), tokens.end()).size();
  };
  request.params.logit_bias = {{9, 1.5}};
  EXPECT_EQ(distinct(), 1);
  request.params.presence_penalty = 2;
  EXPECT_EQ(distinct(), 60);
}

TEST_F(Sampling, SeedsDecideAndPositionsDiffer) {
  Request request = greedy({1}, 40);
  request.params.temperature = 1000;
  EXPECT_NE(run(engine_, request).tokens, run(engine_, request).tokens);
  request.params.seed = 1;
  const std::vector<Token> tokens = run(engine_, request).tokens;
  EXPECT_EQ(run(engine_, request).tokens, tokens);
  EXPECT_GT(std::set<Token>(tokens.begin(), tokens.end()).size(), 25);
  request.params.seed = 2;
  EXPECT_NE(run(engine_, request).tokens, tokens);
}

TEST_F(Sampling, EachFilterCanNarrowTheChoiceToTheBestToken) {
  const Request best = greedy({1, 2}, 10);
  const std::vector<Token> expected = run(engine_, best).tokens;
  std::vector<Request> requests(4, best);
  for (Request& request : requests) request.params.temperature = 1;
  requests[0].params.top_k = 1;
  requests[1].params.top_p = 1e-6F;
  requests[2].params.min_p = 1;
  requests[3].params.temperature = 1e-40F;
  for (const Request& request : requests) EXPECT_EQ(run(engine_, request).tokens, expected);
}

TEST_F(Sampling, BadRequestsNameTheirField) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const std::pair<const char*, SamplingParams> cases[] = {
      {"temperature", {.temperature = -1}},
      {"temperature", {.temperature = kNan}},
      {"top_p", {.top_p = 0}},
      {"top_k", {.top_k = -2}},
      {"min_p", {.min_p = 1.5}},
      {"presence_penalty", {.presence_penalty = 3}},
      {"frequency_penalty", {.frequency_penalty = kNan}},
      {"repetition_penalty", {.repetition_penalty = 0}},
      {"logit_bias", {.logit_bias = {{TinyHybrid::kVocab, 1}}}},
      {"logit_bias", {.logit_bias = {{1, kNan}}}},
      {"max_tokens", {.max_tokens = -1}},
      {"max_tokens", {.max_tokens = std::numeric_limits<int>::max()}},
      {"min_tokens", {.max_tokens = 2, .min_tokens = 3}},
      {"stop", {.stop = {""}}},
      {"stop", {.stop = {"\xff"}}},
      {"stop", {.stop = std::vector<std::string>(129, "a")}},
      {"stop_token_ids", {.stop_token_ids = {-1}}},
      {"logprobs", {.logprobs = 21}},
      {"prompt_logprobs", {.prompt_logprobs = -1}},
  };
  for (const auto& [field, params] : cases) {
    const Request request{{1}, params};
    EXPECT_THAT(error_of([&] { start(engine_, request); }), HasSubstr(field));
  }
  EXPECT_THAT(error_of([&] { engine_.validate({}); }), HasSubstr("prompt is empty"));
  EXPECT_THAT(error_of([&] { engine_.validate({{1, 203}}); }), HasSubstr("token id 203"));
  EXPECT_THAT(error_of([&] { engine_.validate(greedy(random_prompt(250, 1), 7)); }),
              AllOf(HasSubstr("maximum context length is 256 tokens"),
                    HasSubstr("requested 7 output tokens"),
                    HasSubstr("prompt contains at least 250 input tokens")));
  EXPECT_EQ(engine_.unfinished_requests(), 0);
  EXPECT_EQ(run(engine_, greedy(random_prompt(256, 1), 0)).finish, FinishReason::length);
}

TEST(Text, AStopStringCutsTheTextAndMinTokensDelaysIt) {
  Engine engine(options_for(fixture("llama-nvfp4")));
  Request request = greedy({1, 2, 3}, 10);
  request.params.logit_bias = {{*FixtureText(fixture("llama-nvfp4")).tokenizer.find("a"), 100}};
  request.params.stop = {"b", "aaa"};
  RequestOutput result = run(engine, request);
  EXPECT_EQ(result.tokens.size(), 3);
  EXPECT_EQ(result.text, "");
  EXPECT_EQ(result.stop_string, "aaa");

  request.params.min_tokens = 4;
  EXPECT_EQ(run(engine, request).text, "aa");
  request.params.include_stop_str_in_output = true;
  EXPECT_EQ(run(engine, request).text, "aaaaa");

  request.params.stop = {"aaab"};
  result = run(engine, request);
  EXPECT_EQ(result.text, std::string(10, 'a'));
  EXPECT_EQ(result.finish, FinishReason::length);
}

TEST(Text, SpecialTokensAreSkippedOnRequest) {
  Engine engine(options_for(fixture("llama-nvfp4")));
  const Token end = engine.info().generation_defaults.end_tokens.at(0);
  Request request = greedy({5}, 1);
  request.params.logit_bias = {{end, 100}};
  EXPECT_EQ(run(engine, request).text, "");
  request.params.skip_special_tokens = false;
  EXPECT_EQ(run(engine, request).text, FixtureText(fixture("llama-nvfp4")).tokenizer.bytes_of(end));
}

}  // namespace
}  // namespace nybble::testing
