// Grammars and reasoning budgets, through a model that knows nothing of either.
#include <nlohmann/json.hpp>

#include <regex>

#include "engine/fixture_text.h"
#include "engine/harness.h"
#include "engine/sampling/constraint.h"
#include "ops/sampling/sampling.h"
#include "text/grammar.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Kind = GrammarSpec::Kind;

class Constrained : public ::testing::TestWithParam<bool> {
 protected:
  Request request(const GrammarSpec& spec, int seed) const {
    return {.prompt = random_prompt(5 + seed, seed),
            .params = {.temperature = 1.5F, .seed = seed, .logprobs = 1},
            .grammar = text_.compile(engine_, spec)};
  }
  Token token(std::string_view text) const { return text_.tokenizer.encode(text, false).at(0); }

  FixtureText text_{fixture("llama-nvfp4")};
  Engine engine_{options_for(fixture("llama-nvfp4")), std::make_unique<WrappedBackend>(GetParam())};
};

INSTANTIATE_TEST_SUITE_P(Graphs, Constrained, ::testing::Bool());

TEST_P(Constrained, EachRequestOfABatchFollowsItsOwnGrammar) {
  const std::vector<std::string> patterns = {"[a-f]{3}-[0-9]{2,5}", "(yes|no|perhaps)",
                                             "(é){1,3}ü"};
  std::vector<Request> requests;
  for (int seed = 0; seed < 8; ++seed) {
    requests.push_back(request({Kind::regex, patterns[seed % 4 % 3]}, seed));
    if (seed % 4 == 3) requests.back() = greedy(random_prompt(9, seed), 7);
  }
  const std::vector<RequestOutput> results = run_together(engine_, requests);
  for (size_t i = 0; i < results.size(); ++i) {
    SCOPED_TRACE(results[i].text);
    expect_identical(results[i], run(engine_, requests[i]));
    if (i % 4 == 3) continue;
    EXPECT_EQ(results[i].finish, FinishReason::stop);
    EXPECT_TRUE(std::regex_match(results[i].text, std::regex(patterns[i % 4])));
  }
}

TEST_P(Constrained, AModelThatPrefersBlanksStillEndsItsJson) {
  const std::string schema = R"({"type": "object", "required": ["ok"], "properties":
                                 {"ok": {"type": "boolean"}}, "additionalProperties": false})";
  const std::string tag =
      R"({"type": "structural_tag", "format": {"type": "json_schema", "json_schema": )" + schema +
      "}}";
  for (const GrammarSpec& spec :
       {GrammarSpec{Kind::json_schema, schema}, {Kind::structural_tag, tag}}) {
    Request blanks = request(spec, 1);
    blanks.params.logit_bias = {{token(" "), 100}};
    const RequestOutput result = run(engine_, blanks);
    EXPECT_EQ(result.finish, FinishReason::stop);
    EXPECT_THAT(result.text, HasSubstr(std::string(16, ' ')));
    EXPECT_TRUE(nlohmann::json::parse(result.text).at("ok").is_boolean());
  }
}

TEST_P(Constrained, AGrammarEndsDespiteMinTokensAndIgnoreEos) {
  Request long_one = request({Kind::ebnf, R"(root ::= "7" | "7" "q" "7")"}, 2);
  long_one.params.min_tokens = 20;
  long_one.params.ignore_eos = true;
  const RequestOutput result = run(engine_, long_one);
  EXPECT_EQ(result.text, "7q7");
  EXPECT_EQ(result.finish, FinishReason::stop);
}

TEST_P(Constrained, TheGrammarStartsAfterReasoningWhichEndsWithItsBudget) {
  const Token open = token("<");
  const Token close = token(">");
  const Token end = engine_.info().generation_defaults.end_tokens.at(0);
  Request thinker = request({Kind::regex, "q"}, 3);
  thinker.params.temperature = 0;
  thinker.params.logit_bias = {{end, 100}, {open, 80}, {token("\n"), 60}};
  for (const bool begun : {false, true}) {
    thinker.thinking = {open, close, begun, 2};
    std::vector<Token> expected = {open, open, close, token("\n"), token("\n"), token("q"), end};
    if (!begun) expected.insert(expected.begin(), open);
    const RequestOutput result = run(engine_, thinker);
    EXPECT_EQ(result.tokens, expected);
    EXPECT_EQ(result.reasoning_tokens, begun ? 3 : 4);
  }
}

TEST_P(Constrained, DraftsThatStartACallOrCodeLeaveNoTrace) {
  const Token call = token("[");
  Request thinker = request({Kind::regex, R"(\[q)"}, 1);
  thinker.thinking = {.open = token("<"), .close = token(">"), .begun = true, .call_open = call};
  const RequestContext context{.tokenizer = &text_.tokenizer};
  Constraint constraint(thinker, context);
  const size_t words = (engine_.info().model.vocab + 31) / 32;
  const auto allows_text_after = [&](const std::vector<Token>& drafts) {
    std::vector<uint32_t> masks((1 + drafts.size()) * words);
    constraint.fill_masks(masks, drafts, 0);
    return allows(&masks[drafts.size() * words], token("a"));
  };
  EXPECT_FALSE(allows_text_after({token("a"), call}));
  EXPECT_TRUE(allows_text_after({token("`"), call}));
  EXPECT_FALSE(allows_text_after({call}));
  EXPECT_TRUE(constraint.accept(token("a")));
  EXPECT_FALSE(constraint.accept(call));
  EXPECT_FALSE(allows_text_after({}));
}

TEST_P(Constrained, ABudgetNeedsNoGrammar) {
  Request thinker = greedy(random_prompt(9, 1), 4);
  thinker.params.logit_bias = {{token("a"), 100}};
  thinker.thinking = {token("<"), token(">"), true, 1};
  EXPECT_THAT(run(engine_, thinker).tokens,
              ElementsAre(token("a"), token(">"), token("a"), token("a")));
}

}  // namespace
}  // namespace nybble::testing
