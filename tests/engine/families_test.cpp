// In each family with layers of its own, a request's results do not depend on how it is scheduled.
#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/harness.h"

namespace nybble::testing {
namespace {

class EachFamily : public ::testing::TestWithParam<const char*> {
 protected:
  EachFamily() {
    options_.activation_bits = 16;
    EngineOptions uncached = options_;
    uncached.prefix_caching = false;
    alone_ = std::make_unique<Engine>(uncached);
  }

  static Request seeded(std::vector<Token> prompt, int max_tokens) {
    Request request = greedy(std::move(prompt), max_tokens);
    request.params.temperature = 1;
    request.params.seed = request.params.max_tokens;
    return request;
  }

  void expect_as_alone(Engine& engine, const std::vector<Request>& requests) {
    const std::vector<RequestOutput> results = run_together(engine, requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(i);
      EXPECT_EQ(results[i].tokens.size(), *requests[i].params.max_tokens);
      expect_identical(results[i], run(*alone_, requests[i]));
    }
  }

  EngineOptions options_ = options_for(fixture(GetParam()));
  std::unique_ptr<Engine> alone_;
};

TEST_P(EachFamily, InChunksBatchesAndPaddedGraphs) {
  std::vector<Request> requests;
  for (const int length : {1, 2, 5, 61, 64, 65, 130}) {
    requests.push_back(seeded(random_prompt(length, length), 6 + length % 7));
    if (length % 2 == 1) requests.back().params.prompt_logprobs = 1;
  }
  options_.max_num_seqs = 5;
  for (const int tokens : {7, 512}) {
    options_.max_num_batched_tokens = tokens;
    Engine engine(options_, std::make_unique<WrappedBackend>(/*has_graphs=*/true));
    expect_as_alone(engine, requests);
  }
}

TEST_P(EachFamily, FromThePrefixCache) {
  Engine engine(options_);
  std::vector<Token> history = random_prompt(100, 1);
  int known = 0;
  for (int turn = 0; turn < 3; ++turn) {
    const Request request = seeded(history, 9);
    const RequestOutput result = run(engine, request);
    expect_identical(result, run(*alone_, request));
    EXPECT_EQ(result.cached_tokens > 0, turn > 0);
    EXPECT_GE(result.cached_tokens, known);
    known = static_cast<int>(history.size());
    for (const std::vector<Token>& more : {result.tokens, random_prompt(30, turn)}) {
      history.insert(history.end(), more.begin(), more.end());
    }
  }
}

TEST_P(EachFamily, UnderPreemption) {
  options_.max_num_batched_tokens = 48;
  options_.kv_cache_bytes = 6 * kKvBlockTokens * alone_->info().work.kv_bytes_per_token;
  Engine engine(options_, std::make_unique<WrappedBackend>(/*has_graphs=*/true));
  std::vector<Request> requests;
  for (int i = 0; i < 5; ++i) requests.push_back(seeded(random_prompt(50, i), 100 + i));
  expect_as_alone(engine, requests);
  EXPECT_GT(engine.stats().preemptions, 0);
}

TEST_P(EachFamily, WithDraftsOrElseRefusesThem) {
  options_.speculation = {.method = Speculation::ngram, .drafts = 4, .shortest_match = 1};
  if (std::string_view(GetParam()).starts_with("nemotron")) {
    EXPECT_THAT(error_of([&] { const Engine engine(options_); }),
                ::testing::AllOf(::testing::HasSubstr("--speculative-config"),
                                 ::testing::HasSubstr("mixer.state_space")));
    return;
  }
  Engine engine(options_, std::make_unique<WrappedBackend>(/*has_graphs=*/true));
  engine.fix_drafts(FixedDrafts{});
  expect_as_alone(engine, {seeded(random_prompt(150, 1), 40), greedy(random_prompt(60, 2), 40)});
  EXPECT_GT(engine.stats().drafts.drafted, 10);
}

// Its scales are the checkpoint's, or else bounds from the weights.
TEST_P(EachFamily, StaysNearTransformersWithAnFp8Cache) {
  const auto expected = nlohmann::json::parse(std::ifstream(fixture(GetParam()) / "expected.json"));
  options_.kv_format = kFp8Kv;
  Engine engine(options_);
  EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"],
                               std::ssize(expected["ids"])),
            0.1);
}

std::string without_dashes(const ::testing::TestParamInfo<const char*>& test) {
  std::string name = test.param;
  std::ranges::replace(name, '-', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(All, EachFamily,
                         ::testing::Values("gpt-oss-mxfp4", "gemma4-unified", "gemma4-nvfp4",
                                           "gemma4-moe-nvfp4", "nemotron-nvfp4",
                                           "muse-glimmer-nvfp4"),
                         without_dashes);

// Biases, factors and the router's choice go by an expert's number, wherever it lies.
TEST(Families, OffloadTheirExperts) {
  for (const char* name : {"gpt-oss-mxfp4", "gemma4-moe-nvfp4", "nemotron-nvfp4"}) {
    SCOPED_TRACE(name);
    expect_offloading_changes_nothing(options_for(fixture(name)), 70,
                                      [] { return std::make_unique<WrappedBackend>(); });
  }
}

// transformers holds the 16-bit stacks transposed, so they take a way of their own to NVFP4.
TEST(Families, QuantizeAsTheyLoad) {
  for (const char* name : {"gpt-oss", "gemma4-moe", "nemotron"}) {
    const auto expected = nlohmann::json::parse(std::ifstream(fixture(name) / "expected.json"));
    EngineOptions options = options_for(fixture(name));
    const size_t unquantized = Engine(options).info().work.routed_expert_bytes;
    options.quantize_nvfp4 = true;
    Engine engine(options);
    EXPECT_LT(engine.info().work.routed_expert_bytes, unquantized / 3) << name;
    // Model Optimizer's NVFP4 costs such fixtures up to 0.32, and unrelated weights over 1.
    EXPECT_LT(mean_logprob_error(engine, expected["ids"], expected["logprobs"], 200), 0.4) << name;
  }
}

}  // namespace
}  // namespace nybble::testing
