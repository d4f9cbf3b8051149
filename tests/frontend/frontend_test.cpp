#include <fstream>

#include "frontend/fields.h"
#include "frontend/pipeline.h"
#include "support/test_support.h"

namespace nybble {
namespace {

using testing::error_of;
using ::testing::HasSubstr;

std::string render(const std::string& source, const std::string& fields) {
  const Processor processor(
      {.chat_template = std::make_shared<ChatTemplate>(source, SpecialTokens())});
  return processor
      .render(read_conversation(Json::parse_request("{" + fields + "}", "it"), processor))
      .text();
}

TEST(Messages, TakeTheFormThatTemplatesExpect) {
  const std::string prompt = render("{{ messages | tojson }}", R"("messages": [
    {"role": "developer", "content": "a"},
    {"role": "system", "content": [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]},
    {"role": "assistant", "content": null, "reasoning": "r",
     "tool_calls": [{"function": {"name": "f", "arguments": "{\"z\": 1, \"a\": 2}"}}]},
    {"role": "developer", "content": "d", "tool_calls": []}])");
  EXPECT_EQ(Json::try_parse(prompt).value(), Json::try_parse(R"([
    {"role": "system", "content": "a\n\nb\nc"},
    {"role": "assistant", "content": "", "reasoning_content": "r", "reasoning": "r",
     "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"z": 1, "a": 2}}}]},
    {"role": "system", "content": "d"}])")
                                                 .value());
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

TEST(Processor, CachesAChatsTokensForEachClientAndSalt) {
  const Processor open({.tokenizer = std::make_shared<Tokenizer>(
                            NYBBLE_SOURCE_DIR "/tests/fixtures/llama-nvfp4/tokenizer.json"),
                        .chat_template = std::make_shared<ChatTemplate>("{{ messages[0].content }}",
                                                                        SpecialTokens()),
                        .vocab = 1 << 20,
                        .max_model_len = 1024});
  const Json body = Json::parse_request(
      R"({"messages": [{"role": "user", "content": "A message that is long enough to be cached"}]})",
      "it");
  const auto is_new = [&](size_t client, const char* salt) {
    const size_t before = open.model().passages->bytes();
    open.for_client(client).prepare(ChatRequest{.conversation = read_conversation(body, open),
                                                .settings = {.cache_salt = salt}});
    return open.model().passages->bytes() > before;
  };
  EXPECT_TRUE(is_new(0, ""));
  EXPECT_FALSE(is_new(0, ""));
  EXPECT_TRUE(is_new(1, ""));
  EXPECT_TRUE(is_new(1, "salt"));
  EXPECT_FALSE(is_new(1, "salt"));
}

TEST(Pipeline, NeedsATokenizerButNoChatTemplate) {
  const testing::TempDir folder;
  std::filesystem::copy(NYBBLE_SOURCE_DIR "/tests/fixtures/llama-nvfp4", folder.path());
  const PipelineOptions options{
      {.model = folder.path(), .device = "cpu", .cpu_threads = 1, .max_model_len = 64}};
  std::ofstream(folder.path() / "chat_template.jinja") << "{% if %}";
  Pipeline pipeline(options);
  EXPECT_EQ(pipeline.processor().model().chat_template, nullptr);
  const auto prepare = [&](size_t /*index*/) {
    return pipeline.processor().prepare(
        CompletionRequest{{"a"}, {{.max_tokens = 2, .ignore_eos = true}}});
  };
  EXPECT_EQ(pipeline.generate(1, prepare, {})[0].choices[0].tokens.size(), 2);

  std::filesystem::remove(folder.path() / "tokenizer.json");
  EXPECT_THAT(error_of([&] { const Pipeline other(options); }),
              AllOf(HasSubstr("tokenizer.json"), HasSubstr("--tokenizer")));
}

}  // namespace
}  // namespace nybble
