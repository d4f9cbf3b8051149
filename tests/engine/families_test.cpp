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
  requests.reserve(5);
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
                                           "gemma4-moe-nvfp4", "nemotron-nvfp4", "nemotron-latent",
                                           "muse-glimmer-nvfp4", "qwen4-nvfp4", "inkling2",
                                           "inkling2-nvfp4"),
                         without_dashes);

// Drafts are the true tokens but for every `period`-th, so steps take back all, some or none of
// what they wrote to the n-gram history and the indexer's cache. Later turns go on from there.
TEST(Families, Qwen4TakesBackRejectedDrafts) {
  EngineOptions options = options_for(fixture("qwen4"));
  options.activation_bits = 16;
  options.speculation.method = Speculation::none;
  options.prefix_caching = false;
  Engine plain(options);
  options.prefix_caching = true;
  for (const auto& [drafts, period] : {std::pair(3, 5), std::pair(kMaxDrafts, 19)}) {
    options.speculation = {.method = Speculation::mtp, .drafts = drafts};
    auto backend = std::make_unique<WrappedBackend>(/*has_graphs=*/true);
    WrappedBackend& watched = *backend;
    Engine engine(options, std::move(backend));
    engine.fix_drafts(FixedDrafts{});
    std::vector<Token> text = random_prompt(9, period);
    watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
      change_drafts(args, launch, [&](Token draft) {
        const auto& advance = std::get<AdvanceArgs>(args);
        const int at = advance.slots.states[advance.spans->slot].context_len + 1 + advance.draft;
        return at % period != 0 && at < std::ssize(text) ? text[at] : draft;
      });
    };
    for (int turn = 0; turn < 3; ++turn) {
      Request request = greedy(text, 50 + turn);
      request.params.temperature = 1;
      request.params.seed = turn;
      const RequestOutput expected = run(plain, request);
      text.insert(text.end(), expected.tokens.begin(), expected.tokens.end());
      const RequestOutput result = run(engine, request);
      expect_identical(result, expected);
      EXPECT_EQ(result.cached_tokens > 0, turn > 0);
    }
    const DraftCounts counts = engine.stats().drafts;
    EXPECT_GT(counts.accepted, 90);
    EXPECT_LT(counts.accepted, counts.drafted - 20);
  }
}

// Its contexts never leave the dense kernels, and a longer model's decodes never use them.
TEST(Families, Qwen4GivesTheSameBitsThroughDenseAndSparseAttention) {
  EngineOptions options = options_for(fixture("qwen4-nvfp4"));
  options.activation_bits = 16;
  options.hf_overrides = R"({"indexer_budget": 128})";
  Engine sparse(options);
  options.max_model_len = 128;
  auto backend = std::make_unique<WrappedBackend>();
  WrappedBackend& watched = *backend;
  Engine dense(options, std::move(backend));
  watched.intercept = [](std::string_view name, const OpArgs&, const auto& launch) {
    EXPECT_NE(name, "sparse_attention");
    launch();
  };
  const Request request = greedy(random_prompt(50, 1), 70);
  expect_identical(run(sparse, request), run(dense, request));
}

// Of its six runs of a layer, four have a window of 9. They differ from the others in their heads.
TEST(Families, CountEachPassOfALoopInTheirLimits) {
  const ModelWork work = Engine(options_for(fixture("inkling2-nvfp4"))).info().work;
  double windowed_bytes = 0;
  for (const ModelWork::Limited& layers : work.limited_attention)
    windowed_bytes += layers.bytes_per_token;
  EXPECT_EQ(windowed_bytes, 4 * 2 * 32 * sizeof(Bf16));
  EXPECT_EQ(work.attention_flops_per_pair, 4 * (4 * 64 + 2 * 256));
}

// Biases, factors and the router's choice go by an expert's number, wherever it lies.
TEST(Families, OffloadTheirExperts) {
  for (const char* name :
       {"gpt-oss-mxfp4", "gemma4-moe-nvfp4", "nemotron-nvfp4", "nemotron-latent", "qwen4-nvfp4"}) {
    SCOPED_TRACE(name);
    expect_offloading_changes_nothing(options_for(fixture(name)), 70,
                                      [] { return std::make_unique<WrappedBackend>(); });
  }
}

// The first loop goes back to a layer with the other spare places, and the second to the same ones.
TEST(Families, OffloadTheExpertsOfLayersInALoop) {
  for (const int end : {3, 2}) {
    EngineOptions options = options_for(fixture("inkling2-nvfp4"));
    options.dummy_weights = end == 2;
    options.hf_overrides = format_text(
        R"({{"loop_config": {{"core_start": 1, "core_end": {}, "num_passes": 2, "gate_rank": 8}}}})",
        end);
    expect_offloading_changes_nothing(options, 70, [] {
      auto backend = std::make_unique<WrappedBackend>();
      backend->defers = true;
      return backend;
    });
  }
}

// transformers holds the 16-bit stacks transposed, so they take a way of their own to NVFP4.
TEST(Families, QuantizeAsTheyLoad) {
  for (const char* name : {"gpt-oss", "gemma4-moe", "nemotron", "inkling2"}) {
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
