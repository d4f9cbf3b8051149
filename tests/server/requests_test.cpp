// Reading requests and writing replies, with no engine.
#include <nlohmann/json.hpp>

#include <limits>

#include "server/api_keys.h"
#include "server/mailbox.h"
#include "server/messages.h"
#include "server/routes.h"
#include "support/test_support.h"

namespace nybble::server {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using testing::error_of;
using ::testing::HasSubstr;

const ServedModel kModel{.names = {"toy"},
                         .defaults = {.temperature = 0.5F, .top_k = 20},
                         .vocab = 100,
                         .max_model_len = 32};

GenerationJob completion(const std::string& fields) {
  const Json body = parse_json_object("{" + fields + "}", "the body");
  return read_completion(Field(body), kModel);
}

std::string render(const std::string& source, const std::string& fields) {
  const ChatTemplate chat_template(source, {});
  const Json body = Json::parse("{" + fields + "}");
  return render_chat(Field(body), {.chat_template = &chat_template,
                                   .part_separator = part_separator(chat_template)});
}

TEST(Json, BuildsWhatTheLibraryBuilds) {
  const char* text =
      R"({"z": [1, -2, 2.5, [], [[null]], {}], "a": {"y": true, "b": "\u00e9", "y": [0]},
                         "z": {"k": 18446744073709551615}, "m": [{"b": 1, "a": []}, ""]})";
  EXPECT_EQ(parse_json_object(text, "it").dump(), Json::parse(text).dump());
}

TEST(Json, HasLimits) {
  const auto nested = [](size_t depth) {
    return R"({"a":)" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_TRUE(parse_json_object(nested(kMaxJsonDepth), "it").is_object());
  EXPECT_EQ(error_of([&] { parse_json_object(nested(kMaxJsonDepth + 1), "it"); }),
            "it has more than 64 levels of nesting");
  std::string wide = "{";
  for (size_t key = 0; key <= kMaxJsonKeys; ++key) wide += format_text("\"{}\":0,", key);
  EXPECT_THAT(error_of([&] { parse_json_object(wide, "it"); }), HasSubstr("2048 keys"));
}

TEST(Json, ReadsABomAndAbridgesWhatItQuotes) {
  EXPECT_EQ(parse_json_object("\xEF\xBB\xBF{\"a\":\r\n1}\r\n", "it")["a"], 1);
  EXPECT_LT(error_of([] { parse_json_object('"' + std::string(9999, 'x'), "it"); }).size(), 300);
}

TEST(Completion, DefaultsComeFromTheRequestThenTheCheckpointThenNeutral) {
  const auto params = completion(R"("prompt": [1], "top_k": 3.0, "top_p": null)").choices[0].params;
  EXPECT_EQ(params.top_k, 3);
  EXPECT_EQ(params.temperature, 0.5F);
  EXPECT_EQ(params.top_p, 1.0F);
  EXPECT_EQ(params.max_tokens, 16);
}

TEST(Completion, ChoicesGoPromptByPromptWithTheirOwnSeeds) {
  const auto choices = completion(R"("prompt": [[1], [2, 3]], "n": 2, "seed": 7)").choices;
  ASSERT_EQ(choices.size(), 4);
  EXPECT_THAT(choices[1].prompt, ElementsAre(1));
  EXPECT_THAT(choices[2].prompt, ElementsAre(2, 3));
  EXPECT_EQ(choices[2].params.seed, 7);
  EXPECT_EQ(choices[3].params.seed, 8);
}

TEST(Completion, TruncationKeepsTheEnd) {
  const std::string prompt = R"("prompt": [1, 2, 3, 4], )";
  EXPECT_THAT(completion(prompt + R"("truncate_prompt_tokens": 3)").choices[0].prompt,
              ElementsAre(2, 3, 4));
  EXPECT_THAT(
      completion(prompt + R"("truncate_prompt_tokens": -1, "max_tokens": 30)").choices[0].prompt,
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
  EXPECT_EQ(generation.choices[0].params.prompt_logprobs, 1);
  const Json reply = Json::parse(generation.writer->whole({{
      .tokens = {8},
      .logprobs = {{{8, -0.25F}, 1, {{8, -0.25F}}}},
      .prompt_logprobs = {{{6, kNever}, 9, {{7, -0.5F}}}},
      .finish = FinishReason::stop,
  }}));
  EXPECT_EQ(reply["choices"][0]["text"], "");
  EXPECT_EQ(reply["choices"][0]["logprobs"], Json::parse(R"({
    "tokens": ["token_id:5", "token_id:6", "token_id:8"],
    "token_logprobs": [null, -9999.0, -0.25],
    "top_logprobs": [null, {"token_id:7": -0.5, "token_id:6": -9999.0}, {"token_id:8": -0.25}],
    "text_offset": [0, 0, 0]})"));
  EXPECT_EQ(reply["usage"]["total_tokens"], 3);
}

TEST(Completion, AStreamEndsProperlyAfterAFailure) {
  const GenerationJob generation = completion(R"("prompt": [5], "stream": true)");
  EXPECT_THAT(generation.writer->events(0, {.tokens = {1}, .text = "a\n\nb"}),
              EndsWith(R"("text":"a\n\nb"}]})"
                       "\n\n"));
  EXPECT_EQ(generation.writer->failure({500, "lost"}),
            R"(data: {"error":{"message":"lost","type":"InternalServerError","param":null,)"
            "\"code\":500}}\n\ndata: [DONE]\n\n");
}

TEST(Messages, TakeTheFormThatTemplatesExpect) {
  const Json body = Json::parse(R"({"messages": [
    {"role": "developer", "content": "a"},
    {"role": "system", "content": [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]},
    {"role": "assistant", "content": null, "reasoning": "r",
     "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\": 1, \"a\": 2}"}}]},
    {"role": "developer", "content": "d", "tool_calls": []}]})");
  EXPECT_EQ(prepare_messages(Field(body)["messages"], "\n"), Json::parse(R"([
    {"role": "system", "content": "a\n\nb\nc"},
    {"role": "assistant", "content": "", "reasoning_content": "r", "reasoning": "r",
     "tool_calls": [{"function": {"name": "f", "arguments": {"z": 1, "a": 2}}}]},
    {"role": "system", "content": "d"}])"));
}

TEST(Messages, PartsAreJoinedAsTheTemplateWouldJoinThem) {
  const std::string parts = R"("messages": [{"role": "user", "content": ["x", "y"]}])";
  EXPECT_EQ(render("{{ '>' + messages[0].content }}", parts), ">x\ny");
  EXPECT_EQ(render("{% set c = messages[0].content %}{% if c is string %}{{ c }}{% else %}"
                   "{% for part in c %}{{ part.text }}{% endfor %}{% endif %}",
                   parts),
            "xy");
}

TEST(Messages, TheFinalMessageIsContinuedWhereItEnds) {
  const std::string fields =
      R"("messages": [{"role": "assistant", "content": "end "}], "continue_final_message": true)";
  EXPECT_EQ(render("<{{ messages[0].content }}>end", fields), "<end ");
  EXPECT_EQ(render("<{{ messages[0].content | trim }}>end", fields), "<end");
  EXPECT_THAT(error_of([&] { render("nothing", fields); }), HasSubstr("drops that message"));
}

TEST(Messages, TemplateArgumentsOverrideReasoningEffort) {
  const std::string fields = R"("messages": [{"role": "user"}], "reasoning_effort": "none")";
  EXPECT_EQ(render("{{ enable_thinking }}", fields), "False");
  EXPECT_EQ(render("{{ enable_thinking }}",
                   fields + R"(, "chat_template_kwargs": {"enable_thinking": true})"),
            "True");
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
