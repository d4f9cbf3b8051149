// Reading requests and writing replies, with no engine.
#include <limits>

#include "server/http/api_keys.h"
#include "server/mailbox.h"
#include "server/routes.h"
#include "support/test_support.h"

namespace nybble::server {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using testing::error_of;
using ::testing::HasSubstr;

GenerationJob completion(const std::string& fields) {
  static const Processor processor(
      {.defaults = {.temperature = 0.5F, .top_k = 20}, .vocab = 100, .max_model_len = 32});
  static const ServedModel served{{"toy"}, "toy", processor};
  return read_completion(Json::parse_request("{" + fields + "}", "the body"), served);
}

TEST(Completion, DefaultsComeFromTheRequestThenTheCheckpointThenNeutral) {
  const auto params =
      completion(R"("prompt": [1], "top_k": 3.0, "top_p": null)").request.prompts[0].params;
  EXPECT_EQ(params.top_k, 3);
  EXPECT_EQ(params.temperature, 0.5F);
  EXPECT_EQ(params.top_p, 1.0F);
  EXPECT_EQ(params.max_tokens, 16);
}

TEST(Completion, ChoicesGoPromptByPromptWithTheirOwnSeeds) {
  const auto choices =
      completion(R"("prompt": [[1], [2, 3]], "n": 2, "seed": 7)").request.choices();
  ASSERT_EQ(choices.size(), 4);
  EXPECT_THAT(choices[1].prompt, ElementsAre(1));
  EXPECT_THAT(choices[2].prompt, ElementsAre(2, 3));
  EXPECT_EQ(choices[2].params.seed, 7);
  EXPECT_EQ(choices[3].params.seed, 8);
}

TEST(Completion, TruncationKeepsTheEnd) {
  const std::string prompt = R"("prompt": [1, 2, 3, 4], )";
  EXPECT_THAT(completion(prompt + R"("truncate_prompt_tokens": 3)").request.prompts[0].prompt,
              ElementsAre(2, 3, 4));
  EXPECT_THAT(completion(prompt + R"("truncate_prompt_tokens": -1, "max_tokens": 30)")
                  .request.prompts[0]
                  .prompt,
              ElementsAre(3, 4));
}

TEST(Completion, ErrorsNameTheFieldAndTheValue) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("prompt": [1, 100])", "prompt[1] must be a token id from 0 to 99, not 100"},
      {R"("prompt": [[1], []])", "prompt[1] is empty"},
      {R"("prompt": "text")", "no tokenizer"},
      {R"("prompt": [1], "n": 1.5)", "n must be an integer from 1 to 128, not 1.5"},
      {R"("prompt": [1], "seed": 18446744073709551615)", "seed must be an integer"},
      {R"("prompt": [1], "stop": ["a", 4])", "stop[1] must be a string, not 4"},
      {R"("prompt": [1], "logit_bias": {"": 1})", "logit_bias has the key \"\""},
      {R"("prompt": [1], "stream": true, "stream_options": 1)", "stream_options must be an object"},
      {R"("prompt": [1, 2], "max_tokens": 31)", "maximum context length is 32 tokens"},
      {R"("prompt": [1], "best_of": 2)", "best_of"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT(error_of([&] { completion(test.first); }), HasSubstr(test.second));
  }
}

TEST(Completion, EchoWithoutATokenizerKeepsEveryScore) {
  constexpr float kNever = -std::numeric_limits<float>::infinity();
  const GenerationJob generation = completion(R"("prompt": [5, 6], "echo": true, "logprobs": 1)");
  EXPECT_EQ(generation.request.prompts[0].params.prompt_logprobs, 1);
  const RequestOutput output{
      .tokens = {8},
      .logprobs = {{{8, -0.25F}, 1, {{8, -0.25F}}}},
      .prompt_logprobs = {{{6, kNever}, 9, {{7, -0.5F}}}},
      .finish = FinishReason::stop,
  };
  generation.writer->add(0, output, {});
  const Json reply = Json::parse_request(generation.writer->closing(), "it");
  EXPECT_EQ(reply["choices"].at(0)["text"], "");
  EXPECT_EQ(reply["choices"].at(0)["logprobs"], Json::try_parse(R"({
    "tokens": ["token_id:5", "token_id:6", "token_id:8"],
    "token_logprobs": [null, -9999.0, -0.25],
    "top_logprobs": [null, {"token_id:7": -0.5, "token_id:6": -9999.0}, {"token_id:8": -0.25}],
    "text_offset": [0, 0, 0]})")
                                                    .value());
  EXPECT_EQ(reply["usage"]["total_tokens"], 3);
}

TEST(Completion, AStreamEndsProperlyAfterAFailure) {
  const GenerationJob generation = completion(R"("prompt": [5], "stream": true)");
  EXPECT_THAT(generation.writer->add(0, {.tokens = {1}, .text = "a\n\nb"}, {}),
              EndsWith(R"("text":"a\n\nb"}]})"
                       "\n\n"));
  EXPECT_EQ(generation.writer->failure({500, "lost"}),
            R"(data: {"error":{"message":"lost","type":"InternalServerError","param":null,)"
            "\"code\":500}}\n\ndata: [DONE]\n\n");
}

TEST(ApiKeys, OnlyAWholeKeyAuthorizes) {
  const std::vector<std::string> keys = {"ab", "other"};
  EXPECT_TRUE(find_key({.authorization = "Bearer ab"}, keys));
  EXPECT_TRUE(find_key({.authorization = "bearer other"}, keys));
  for (const char* header : {"", "ab", "Bearer ", "Bearer a", "Bearer abab", "Bearer AB"}) {
    EXPECT_FALSE(find_key({.authorization = header}, keys)) << header;
  }
}

TEST(Mailbox, StopsGrowingWhenNobodyReads) {
  int wakes = 0;
  Mailbox mailbox([&] { ++wakes; });
  const RequestOutput update{.tokens = std::vector<Token>(1024)};
  for (size_t sent = 0; sent < 3 * kMaxUnreadTokens; sent += 1024) mailbox.put(0, update);
  const Mail mail = mailbox.take();
  EXPECT_EQ(mail.tokens, kMaxUnreadTokens + 1024);
  EXPECT_TRUE(mail.error.has_value());
  EXPECT_EQ(wakes, 1);
}

}  // namespace
}  // namespace nybble::server
