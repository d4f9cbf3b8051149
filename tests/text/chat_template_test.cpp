// Files, messages and limits. test_chat_template.py compares results with jinja2.
#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include <cstring>
#include <fstream>

#include "support/test_support.h"

namespace nybble {
namespace {

using Variables = nlohmann::ordered_json;
using ::testing::HasSubstr;

std::string render(const std::string& source, const Variables& variables = Variables::object()) {
  return ChatTemplate(source, {.bos = "<s>", .eos = "</s>"}).render(variables);
}

std::string error_in(const std::string& source, const Variables& variables = Variables::object()) {
  return testing::error_of([&] { render(source, variables); });
}

std::string repeated(const std::string& text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) result += text;
  return result;
}

TEST(ChatTemplate, DefinesTheSpecialTokensThatTheCheckpointNames) {
  EXPECT_EQ(render("{{ bos_token }}{{ eos_token }}{{ pad_token is defined }}"), "<s></s>False");
  EXPECT_EQ(render("{{ bos_token }}", {{"bos_token", "^"}}), "^");
}

TEST(ChatTemplate, UserTextStaysText) {
  EXPECT_EQ(render("{{ text }}", {{"text", "{{ 1 + 1 }}{% if %}"}}), "{{ 1 + 1 }}{% if %}");
  EXPECT_EQ(render("{{ text[::-1] }}", {{"text", "a\xE4\xB8"}}), "\uFFFDa");
}

TEST(ChatTemplate, ErrorsNameTheLineAndTheCause) {
  EXPECT_THAT(error_in("a\n{{ 1 + }}"), HasSubstr("line 2: expected an expression"));
  EXPECT_THAT(error_in("\n\n{{ user.name }}"), HasSubstr("line 3: 'user' is undefined"));
  EXPECT_THAT(error_in("{{ 'a' + none }}"), HasSubstr("cannot add a string and none"));
  EXPECT_THAT(error_in("{{ 1|wordwrap }}"), HasSubstr("filter 'wordwrap' is not supported"));
  EXPECT_THAT(error_in("{% if 1 %}"), HasSubstr("ends before 'endif'"));
  EXPECT_THAT(error_in("{{ raise_exception('No system role') }}"), HasSubstr(": No system role"));
}

TEST(ChatTemplate, LimitsTheDepthOfSyntax) {
  for (const char* opener : {"(", "[", "not ", "-", "f(", "1 if 1 else "}) {
    const std::string closer = *opener == '[' ? "]" : std::strchr(opener, '(') ? ")" : "";
    EXPECT_THAT(error_in("{{ " + repeated(opener, 5000) + "1" + repeated(closer, 5000) + " }}"),
                HasSubstr("deeper than 100"));
  }
  EXPECT_THAT(error_in(repeated("{% if 1 %}", 5000)), HasSubstr("deeper than 100"));
  EXPECT_THAT(error_in("{{ 1" + repeated("+1", 5000) + " }}"), HasSubstr("deeper than 500"));
  EXPECT_EQ(render("{{ 1" + repeated("+1", 400) + " }}"), "401");
  EXPECT_THAT(error_in(std::string(2 << 20, 'a')), HasSubstr("over the limit"));
}

TEST(ChatTemplate, LimitsRecursionAndTheDepthOfValues) {
  EXPECT_THAT(error_in("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"),
              HasSubstr("deeper than 1500"));
  for (const std::string wrapped : {"[ns.v]", "{'k': ns.v}", "[ns.v].index"}) {
    EXPECT_THAT(error_in("{% set ns = namespace() %}{% for i in range(999) %}{% set ns.v = " +
                         wrapped + " %}{% endfor %}"),
                HasSubstr("deeper than 256"));
  }
  const Variables deep = Variables::parse(repeated("{\"k\":", 1000) + "1" + repeated("}", 1000));
  EXPECT_THAT(error_in("", deep), HasSubstr("deeper than 256"));
}

TEST(ChatTemplate, LimitsWorkAndMemory) {
  EXPECT_THAT(error_in("{% set s = 'a' * 9000000 %}{% for i in range(99999) %}{% if s.isspace() %}"
                       "{% endif %}{% endfor %}"),
              HasSubstr("more than 100000000 steps"));
  EXPECT_THAT(error_in("{{ 'ab' * 10**15 }}"), HasSubstr("limit of 134217728 bytes"));
  EXPECT_THAT(error_in("{% for i in range(999) %}{{ 'a' * 10**6 }}{% endfor %}"),
              HasSubstr("limit of 134217728 bytes"));
  EXPECT_THAT(error_in("{{ [1] * 10**15 }}"), HasSubstr("limit of 4194304 items"));
  EXPECT_THAT(error_in("{% macro m() %}{% set s = 'a' * 10**7 %}{{ m() }}{% endmacro %}{{ m() }}"),
              HasSubstr("bytes of memory"));
  EXPECT_THAT(error_in("{{ 9 ** 999 }}"), HasSubstr("too large"));
}

TEST(ChatTemplate, LimitsLeaveRoomForALongConversation) {
  const std::string content(1000, 'a');
  Variables messages = Variables::array();
  for (int i = 0; i < 20000; ++i) {
    messages.push_back({{"role", i % 2 == 0 ? "user" : "assistant"}, {"content", content}});
  }
  const std::string source = read_chat_template(testing::sample_checkpoint()).value();
  EXPECT_GT(render(source, {{"messages", messages}}).size(), 20000 * content.size());
}

TEST(ChatTemplateFiles, ATemplateFileWinsOverTheConfigs) {
  const testing::TempDir folder;
  EXPECT_EQ(read_chat_template(folder.path()), std::nullopt);
  std::ofstream(folder.path() / "tokenizer_config.json") << R"({"chat_template": [
      {"name": "rag", "template": "other"}, {"name": "default", "template": "listed"}]})";
  EXPECT_EQ(read_chat_template(folder.path()), "listed");
  std::ofstream(folder.path() / "chat_template.json") << R"({"chat_template": "json"})";
  EXPECT_EQ(read_chat_template(folder.path()), "json");
  std::ofstream(folder.path() / "chat_template.jinja") << "\xEF\xBB\xBFone\r\ntwo\r\n";
  EXPECT_EQ(render(read_chat_template(folder.path()).value()), "one\ntwo");
}

TEST(ChatTemplateFiles, SpecialTokensAreStringsObjectsOrNull) {
  const testing::TempDir folder;
  std::ofstream(folder.path() / "tokenizer_config.json")
      << R"({"bos_token": null, "eos_token": {"content": "</s>"}})";
  std::ofstream(folder.path() / "special_tokens_map.json")
      << R"({"eos_token": "old", "pad_token": "<pad>"})";
  const SpecialTokens tokens = read_special_tokens(folder.path());
  EXPECT_EQ(tokens.bos, "");
  EXPECT_EQ(tokens.eos, "</s>");
  EXPECT_EQ(tokens.pad, "<pad>");
}

TEST(ChatTemplateFiles, NamesADamagedConfig) {
  const testing::TempDir folder;
  std::ofstream(folder.path() / "tokenizer_config.json") << R"({"chat_template": )";
  EXPECT_THAT(testing::error_of([&] { read_chat_template(folder.path()); }),
              HasSubstr("tokenizer_config.json is not valid JSON"));
}

}  // namespace
}  // namespace nybble
