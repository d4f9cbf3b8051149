#include "text/grammar.h"

#include <cstdlib>
#include <ctime>
#include <random>
#include <thread>

#include "support/test_support.h"
#include "text/isolated.h"

namespace nybble {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using GrammarKind = GrammarSpec::Kind;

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
  const auto matcher = GrammarMatcher::make(compiler_.compile({GrammarKind::regex, "[a-m]+"}));
  std::vector<uint32_t> mask((tokenizer_.size() + 2 + 31) / 32);
  for (const bool begun : {false, true}) {
    matcher->fill_mask(mask);
    for (Token token = 0; token < tokenizer_.size() + 2; ++token) {
      const std::string_view text = tokenizer_.bytes_of(token);
      const bool fits = !text.empty() && text.find_first_not_of("abcdefghijklm") == text.npos;
      EXPECT_EQ((mask[token / 32] >> token % 32) & 1, token == end_ ? begun : fits) << token;
    }
    EXPECT_FALSE(matcher->accept(*tokenizer_.find("z")));
    EXPECT_TRUE(matcher->accept(*tokenizer_.find("a")));
  }
}

TEST_F(Grammars, TheSameSourceIsCompiledOnce) {
  const GrammarSpec spec{GrammarKind::json_schema, R"({"type": "integer"})"};
  EXPECT_EQ(compiler_.find(spec), nullptr);
  const auto grammar = compiler_.compile(spec);
  EXPECT_EQ(compiler_.compile(spec), grammar);
  EXPECT_EQ(compiler_.find(spec), grammar);
}

TEST_F(Grammars, MistakesAreNamed) {
  expect_refusal({GrammarKind::json_schema, R"({"type": "strang"})"}, "strang");
  expect_refusal({GrammarKind::ebnf, "root ::= missing"}, "missing");
  expect_refusal({GrammarKind::regex, "(a"}, "parenthesis");
  expect_refusal({GrammarKind::structural_tag, "{"}, "parse error");
  expect_refusal({GrammarKind::regex, std::string(kMaxGrammarBytes + 1, 'a')},
                 "the limit is 1048576");
}

TEST_F(Grammars, OneThatOverflowsTheStackIsRefused) {
  const std::string nested = std::string(400000, '[') + std::string(400000, ']');
  expect_refusal({GrammarKind::json_schema, R"({"const": )" + nested + "}"}, "too deeply nested");
}

// A mask takes short cuts inside strings, where accept() reads every byte.
TEST_F(Grammars, ASchemasMaskHoldsTheTokensThatAreAccepted) {
  const GrammarSpec spec{GrammarKind::json_schema,
                         R"({"type": "array", "minItems": 6, "prefixItems": [
      {"type": "string", "minLength": 3, "maxLength": 9}, {"type": "string", "pattern": "a"},
      {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "string", "pattern": "^[a-t ]+$"}]},
      {"type": "string", "pattern": "^[^u-z]+$", "minLength": 2, "maxLength": 40},
      {"type": "object"}, {"items": {"type": "string", "maxLength": 4}, "uniqueItems": true}]})"};
  std::mt19937 random(1);
  std::vector<uint32_t> mask((tokenizer_.size() + 2 + 31) / 32);
  for (int answer = 0; answer < 4; ++answer) {
    const auto matcher = GrammarMatcher::make(compiler_.compile(spec));
    for (int step = 0; step < 80; ++step) {
      matcher->fill_mask(mask);
      std::vector<Token> allowed;
      for (Token token = 0; token < tokenizer_.size() + 2; ++token) {
        const bool accepted = matcher->accept(token);
        matcher->roll_back(accepted ? 1 : 0);
        ASSERT_EQ((mask[token / 32] >> token % 32) & 1, accepted) << token;
        if (accepted)
          allowed.insert(allowed.end(), tokenizer_.bytes_of(token) == "\"" ? 60 : 1, token);
      }
      ASSERT_FALSE(allowed.empty());
      const Token next = allowed[random() % allowed.size()];
      if (next == end_) break;
      matcher->accept(next);
    }
  }
}

TEST_F(Grammars, AnInterruptedCompilerIsUnavailable) {
  compiler_.interrupt();
  EXPECT_THROW(compiler_.compile({GrammarKind::json_schema, "{}"}), Unavailable);
}

TEST(Isolation, WorkThatSpinsOrDiesIsAtFaultAndWorkThatWaitsIsNot) {
  const auto trying = [](const std::function<void()>& work, int milliseconds) {
    const auto counted = [=] { return (work(), size_t{7}); };
    const std::chrono::milliseconds wall_time(milliseconds);
    return [=] { return run_isolated(counted, {std::chrono::seconds(1), wall_time, 1 << 28}); };
  };
  const auto spin = [] {
    while (std::clock() >= 0) continue;
  };
  EXPECT_EQ(trying([] {}, 60000)(), 7);
  EXPECT_THROW(trying([] { std::this_thread::sleep_for(std::chrono::minutes(1)); }, 50)(),
               Unavailable);
  EXPECT_THAT(trying(spin, 60000), ThrowsMessage<Error>(HasSubstr("over 1 s of processor time")));
  EXPECT_THAT(trying(std::abort, 60000), ThrowsMessage<Error>(HasSubstr("too large")));
  EXPECT_THAT(trying([] { fail("{}", std::string(1 << 29, 'x').back()); }, 60000),
              ThrowsMessage<Error>(HasSubstr("too large")));
}

}  // namespace
}  // namespace nybble
