// What comes from the cache, and that it changes no bit of a result.
#include <fstream>
#include <random>

#include "engine/harness.h"
#include "ops/batch.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;

std::vector<Token> joined(std::vector<Token> first, const std::vector<Token>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class PrefixCaching : public ::testing::Test {
 protected:
  void start_engines() {
    EngineOptions plain = options_;
    plain.prefix_caching = false;
    plain.kv_cache_bytes.reset();
    plain_ = std::make_unique<Engine>(plain);
    engine_ = std::make_unique<Engine>(options_, std::make_unique<WrappedBackend>(true));
  }

  std::vector<RequestOutput> checked(const std::vector<Request>& requests) {
    std::vector<RequestOutput> results = run_together(*engine_, requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      const RequestOutput expected = run(*plain_, requests[i]);
      EXPECT_EQ(expected.cached_tokens, 0);
      expect_identical(results[i], expected);
    }
    return results;
  }
  int cached(const Request& request) { return checked({request}).front().cached_tokens; }
  int cached(const std::vector<Token>& prompt) { return cached(greedy(prompt, 3)); }

  // Conversations that grow, fork and are cut short, a few at a time, in a cache of five blocks.
  void expect_exact_under_pressure() {
    options_.kv_cache_bytes = 5 * kKvBlockTokens * Engine(options_).info().work.kv_bytes_per_token;
    options_.max_num_seqs = 3;
    options_.max_num_batched_tokens = 70;
    start_engines();
    std::mt19937 random(1);
    std::vector<std::vector<Token>> histories = {{}};
    int total = 0;
    for (int round = 0; round < 20 && !HasFailure(); ++round) {
      std::vector<Request> requests(1 + random() % 4);
      for (Request& request : requests) {
        std::vector<Token> history =
            histories[histories.size() - 1 - random() % 3 % histories.size()];
        if (history.size() > 130 || random() % 4 == 0)
          history.resize(random() % (history.size() / 2 + 1));
        request =
            greedy(joined(history, random_prompt(1 + random() % 40, random())), 1 + random() % 80);
      }
      const std::vector<RequestOutput> results = checked(requests);
      for (size_t i = 0; i < results.size(); ++i) {
        histories.push_back(joined(requests[i].prompt, results[i].tokens));
        total += results[i].cached_tokens;
      }
    }
    EXPECT_GT(total, 1000);
    const EngineStats stats = engine_->stats();
    EXPECT_GT(stats.preemptions, 0);
    EXPECT_EQ(stats.used_pages, 0);
    EXPECT_EQ(stats.used_state_slots, 0);
  }

  // Three layers. In Qwen2 the first has no window, which makes a cache group of each.
  void use_windows(const std::string& architecture) {
    std::ofstream(folder_.path() / "config.json")
        << R"({"architectures": [")" << architecture << R"("],
      "vocab_size": 203, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3,
      "num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 50)"
        << (architecture == "Qwen2ForCausalLM"
                ? R"(, "use_sliding_window": true, "max_window_layers": 1})"
                : "}");
    options_ = options_for(folder_.path());
    options_.dummy_weights = true;
  }

  TempDir folder_;
  TinyHybrid hybrid_;
  EngineOptions options_ = hybrid_.options();
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Engine> plain_;
  const std::vector<Token> shared_ = std::vector<Token>(100, 11);
};

TEST_F(PrefixCaching, AttentionResumesFromAnyToken) {
  options_ = options_for(fixture("llama-nvfp4"));
  start_engines();
  EXPECT_EQ(cached(joined(shared_, {1, 2, 3})), 0);
  EXPECT_EQ(cached(joined(shared_, {1, 2, 3})), 102);
  EXPECT_EQ(cached(joined(shared_, {1, 5, 5})), 101);
  EXPECT_EQ(cached({11, 11, 11, 4}), 3);
}

TEST_F(PrefixCaching, AHybridResumesAfterAPromptAndAfterAnOutput) {
  start_engines();
  const RequestOutput first = checked({greedy(shared_, 30)}).front();
  EXPECT_EQ(cached(shared_), 99);
  EXPECT_EQ(cached(joined(joined(shared_, first.tokens), {1, 2})), 129);
}

TEST_F(PrefixCaching, AHybridKeepsStateWherePromptsPartAndAfterTheFirstMessage) {
  start_engines();
  const auto with_tail = [](const std::vector<Token>& head, Token token) {
    return joined(head, std::vector<Token>(40, token));
  };
  EXPECT_EQ(cached(with_tail(shared_, 1)), 0);
  EXPECT_EQ(cached(with_tail(shared_, 2)), 0);
  EXPECT_EQ(cached(with_tail(shared_, 3)), 100);

  const std::vector<Token> message = joined(std::vector<Token>(70, 12), {TinyHybrid::kEndToken});
  EXPECT_EQ(cached(with_tail(message, 1)), 0);
  EXPECT_EQ(cached(with_tail(message, 2)), 71);
}

TEST_F(PrefixCaching, OneSequenceAtATimeStillHasACache) {
  options_.max_num_seqs = 1;
  start_engines();
  cached(shared_);
  cached(random_prompt(200, 1));
  EXPECT_EQ(cached(shared_), 99);
}

TEST_F(PrefixCaching, SaltsShareNothing) {
  start_engines();
  Request request = greedy(shared_, 3);
  std::vector<int> counts;
  for (const char* salt : {"a", "b", "", "a", ""}) {
    request.cache_salt = salt;
    counts.push_back(cached(request));
  }
  EXPECT_THAT(counts, ElementsAre(0, 0, 0, 99, 99));
}

TEST_F(PrefixCaching, AScoredPromptIsComputed) {
  start_engines();
  Request request = greedy(shared_, 3);
  cached(request);
  request.params.prompt_logprobs = 1;
  EXPECT_EQ(cached(request), 0);
}

TEST_F(PrefixCaching, ChoicesOfOnePromptComputeItOnce) {
  start_engines();
  const std::vector<RequestOutput> results =
      checked(std::vector(4, greedy(joined(shared_, shared_), 3)));
  for (size_t i = 0; i < results.size(); ++i) EXPECT_EQ(results[i].cached_tokens, i == 0 ? 0 : 199);
}

TEST_F(PrefixCaching, AWindowServesAContextFarLongerThanTheCache) {
  use_windows("MistralForCausalLM");
  options_.kv_cache_bytes = 3 * kKvBlockTokens * Engine(options_).info().work.kv_bytes_per_token;
  options_.max_model_len = 2000;
  options_.max_num_batched_tokens = 70;
  start_engines();
  const std::vector<Token> prompt = random_prompt(1500, 1);
  const RequestOutput first = checked({greedy(prompt, 200)}).front();
  EXPECT_EQ(cached(joined(prompt, first.tokens)), 1699);
  EXPECT_EQ(cached(prompt), 0);
}

TEST_F(PrefixCaching, AHybridIsExactUnderPressure) { expect_exact_under_pressure(); }

TEST_F(PrefixCaching, AMixtureOfExpertsIsExactUnderPressure) {
  options_ = options_for(fixture("qwen35-moe-modelopt"));
  expect_exact_under_pressure();
}

TEST_F(PrefixCaching, AttentionIsExactUnderPressure) {
  options_ = options_for(fixture("llama-nvfp4"));
  options_.kv_format = kFp8Kv;
  expect_exact_under_pressure();
}

}  // namespace
}  // namespace nybble::testing
