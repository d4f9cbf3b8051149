#include "text/grammar.h"

#include <cstdlib>
#include <thread>

#include "support/test_support.h"
#include "text/isolated.h"

namespace nybble {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Kind = GrammarSpec::Kind;

class Grammars : public ::testing::Test {
 protected:
  void expect_refusal(const GrammarSpec& spec, const std::string& reason) const {
    EXPECT_THAT([&] { compiler_.compile(spec); }, ThrowsMessage<Error>(HasSubstr(reason)));
  }

  Tokenizer tokenizer_{testing::source_dir() / "tests/fixtures/llama-nvfp4/tokenizer.json"};
  const Token end_ = tokenizer_.size();
  GrammarCompiler compiler_{tokenizer_, tokenizer_.size() + 2, {end_}};
};

TEST_F(Grammars, AMaskHoldsTheTokensThatFitAndTheEndOnlyWhereItMay) {
  GrammarMatcher matcher(*compiler_.compile({Kind::regex, "[a-m]+"}));
  std::vector<uint32_t> mask((tokenizer_.size() + 2 + 31) / 32);
  for (const bool begun : {false, true}) {
    matcher.fill_mask(mask);
    for (Token token = 0; token < tokenizer_.size() + 2; ++token) {
      const std::string_view text = tokenizer_.bytes_of(token);
      const bool fits = !text.empty() && text.find_first_not_of("abcdefghijklm") == text.npos;
      EXPECT_EQ((mask[token / 32] >> token % 32) & 1, token == end_ ? begun : fits) << token;
    }
    EXPECT_FALSE(matcher.accept(*tokenizer_.find("z")));
    EXPECT_TRUE(matcher.accept(*tokenizer_.find("a")));
  }
}

TEST_F(Grammars, TheSameSourceIsCompiledOnce) {
  const GrammarSpec spec{Kind::json_schema, R"({"type": "integer"})"};
  EXPECT_EQ(compiler_.find(spec), nullptr);
  const auto grammar = compiler_.compile(spec);
  EXPECT_EQ(compiler_.compile(spec), grammar);
  EXPECT_EQ(compiler_.find(spec), grammar);
}

TEST_F(Grammars, MistakesAreNamed) {
  expect_refusal({Kind::json_schema, R"({"type": "strang"})"}, "strang");
  expect_refusal({Kind::ebnf, "root ::= missing"}, "missing");
  expect_refusal({Kind::regex, "(a"}, "parenthesis");
  expect_refusal({Kind::structural_tag, "{"}, "parse error");
  expect_refusal({Kind::regex, std::string(kMaxGrammarBytes + 1, 'a')}, "the limit is 1048576");
}

TEST_F(Grammars, OneThatOverflowsTheStackIsRefused) {
  const std::string pattern = std::string(400000, '(') + "a" + std::string(400000, ')');
  expect_refusal({Kind::json_schema, R"({"type": "string", "pattern": ")" + pattern + "\"}"},
                 "too deeply nested");
}

TEST(Isolation, WorkThatHangsOrDiesBecomesAnError) {
  const auto failure = [](const std::function<void()>& work, int milliseconds) {
    return [=] { run_isolated(work, {std::chrono::milliseconds(milliseconds), 1 << 28}); };
  };
  EXPECT_THAT(failure([] { std::this_thread::sleep_for(std::chrono::minutes(1)); }, 50),
              ThrowsMessage<Error>(HasSubstr("over 0.05 s")));
  EXPECT_THAT(failure(std::abort, 20000), ThrowsMessage<Error>(HasSubstr("too large")));
  EXPECT_THAT(failure([] { fail("{}", std::string(1 << 29, 'x').back()); }, 20000),
              ThrowsMessage<Error>(HasSubstr("too large")));
}

}  // namespace
}  // namespace nybble
