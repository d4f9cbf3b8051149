// A request's results do not depend on what else the engine is doing.
#include <set>

#include "engine/harness.h"

namespace nybble::testing {
namespace {

using ::testing::ElementsAre;

// prepare_step, the final norm, the head, sample and accept_drafts.
constexpr int kLaunchesAroundGraph = 5;

// Greedy and seeded, with and without edits and scoring, on both sides of a page boundary.
std::vector<Request> mixed_requests() {
  std::vector<Request> requests;
  for (const int length : {1, 2, 5, 61, 64, 65, 130, 17, 63, 40, 120, 3, 33, 128, 90, 18}) {
    const int index = static_cast<int>(requests.size());
    SamplingParams& params =
        requests.emplace_back(greedy(random_prompt(length, index), 6 + 5 * (index % 4))).params;
    if (index % 2 == 1) {
      params.temperature = 0.9F;
      params.top_k = 50;
      params.seed = index;
    }
    if (index % 3 == 0) params.prompt_logprobs = 1;
    if (index % 3 == 1) params.repetition_penalty = 1.3F;
    if (index % 4 == 2) params.frequency_penalty = 0.7F;
  }
  return requests;
}

class Batching : public ::testing::Test {
 protected:
  void expect_as_alone(Engine& engine) {
    const std::vector<Request> requests = mixed_requests();
    EngineOptions plain = model_.options();
    plain.model = options_.model;
    plain.dummy_weights = options_.dummy_weights;
    plain.kv_format = options_.kv_format;
    Engine alone(plain);
    const std::vector<RequestOutput> results = run_together(engine, requests);
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(i);
      EXPECT_EQ(results[i].tokens.size(), *requests[i].params.max_tokens);
      expect_identical(results[i], run(alone, requests[i]));
    }
    EXPECT_EQ(engine.unfinished_requests(), 0);
  }

  TinyHybrid model_;
  EngineOptions options_ = model_.options();
};

TEST_F(Batching, InOneBatch) {
  Engine engine(options_, std::make_unique<WrappedBackend>());
  expect_as_alone(engine);
}

TEST_F(Batching, InSmallChunksWithAnFp8Cache) {
  options_.kv_format = kFp8Kv;
  for (const int tokens : {1, 7}) {
    options_.max_num_batched_tokens = tokens;
    Engine engine(options_, std::make_unique<WrappedBackend>());
    expect_as_alone(engine);
  }
}

TEST_F(Batching, ExpertsInChunksAndThroughPaddedGraphs) {
  for (const auto& [name, tokens] : {std::pair{"qwen35-moe-awq", 13}, {"qwen3-moe-nvfp4", 512}}) {
    options_ = options_for(fixture(name));
    options_.max_num_seqs = 11;
    options_.max_num_batched_tokens = tokens;
    Engine engine(options_, std::make_unique<WrappedBackend>(true));
    expect_as_alone(engine);
  }
}

TEST_F(Batching, ExpertsAreRoutedInsideTheGraph) {
  const TinyHybrid mixture(/*experts=*/true);
  auto backend = std::make_unique<WrappedBackend>(true);
  WrappedBackend& watched = *backend;
  Engine engine(mixture.options(), std::move(backend));
  std::set<int> experts;
  watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    launch();
    if (const auto* route = std::get_if<RouteArgs>(&args))
      experts.insert(route->expert_tiles[1].expert);
  };
  watched.replays = watched.eager_launches = 0;
  run(engine, greedy({5}, 20));
  EXPECT_EQ(watched.replays, 20);
  EXPECT_EQ(watched.eager_launches, 20 * kLaunchesAroundGraph);
  EXPECT_GT(experts.size(), 1);

  // Four layers of experts, each with three BF16 matrices of 16 by 48.
  const ModelWork& work = engine.info().work;
  EXPECT_EQ(work.routed_expert_bytes, 4 * 12 * 3 * 16 * 48 * 2);
  // The dense MLP is 80 wide. Here a token meets four experts of 16, and 13 rows of router.
  EXPECT_EQ(Engine(options_).info().work.bf16_flops_per_token - work.bf16_flops_per_token,
            4 * 2 * 48 * (3 * (80 - 4 * 16) - 13));
}

TEST_F(Batching, UnderPreemption) {
  std::vector<Request> requests;
  for (int i = 0; i < 3; ++i) {
    SamplingParams& params = requests.emplace_back(greedy(random_prompt(50, i), 100)).params;
    params.temperature = 1;
    params.seed = i;
    params.presence_penalty = 1;
    params.prompt_logprobs = 0;
  }
  Engine alone(options_);
  options_.kv_cache_bytes = 5 * kKvBlockTokens * alone.info().work.kv_bytes_per_token;
  options_.max_num_batched_tokens = 48;
  auto backend = std::make_unique<WrappedBackend>(true);
  WrappedBackend& watched = *backend;
  Engine engine(options_, std::move(backend));
  ASSERT_EQ(engine.info().kv_cache_tokens, 5 * kKvBlockTokens);
  int rows = 0;
  watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    if (const auto* embed = std::get_if<EmbedArgs>(&args)) {
      rows += embed->num_tokens - std::count(embed->tokens, embed->tokens + embed->num_tokens, 0);
    }
    launch();
  };
  const std::vector<RequestOutput> results = run_together(engine, requests);
  EXPECT_GT(rows, 3 * 150 + 50) << "nothing was recomputed";
  for (int i = 0; i < 3; ++i) expect_identical(results[i], run(alone, requests[i]));
}

TEST_F(Batching, ThroughPaddedGraphs) {
  options_.max_num_seqs = 11;
  options_.prefix_caching = false;  // so that the slot after those is the padding's
  auto backend = std::make_unique<WrappedBackend>(true);
  WrappedBackend& watched = *backend;
  Engine engine(options_, std::move(backend));
  EXPECT_THAT(watched.captured_rows, ElementsAre(1, 2, 4, 8, 11));

  std::set<int> padded_sizes;
  watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    if (const auto* delta = std::get_if<GatedDeltaArgs>(&args)) {
      const Batch& batch = delta->batch;
      if (batch.sequences[batch.count - 1].state_index == 11) padded_sizes.insert(batch.count);
    }
    launch();
  };
  const int allocations = watched.allocations;
  expect_as_alone(engine);
  EXPECT_GE(padded_sizes.size(), 2);
  EXPECT_EQ(watched.allocations, allocations);
}

// Neither a long context nor penalties add to it, and a limit on length wastes no step.
TEST_F(Batching, ADecodeStepIsOneSmallUploadOneReplayAndOneWait) {
  auto backend = std::make_unique<WrappedBackend>(true);
  WrappedBackend& watched = *backend;
  watched.defers = true;
  Engine engine(options_, std::move(backend));
  watched.uploads = watched.waits = watched.replays = watched.eager_launches = 0;
  watched.uploaded_bytes = 0;
  Request request = greedy({5}, 200);
  request.params.frequency_penalty = 1;
  run(engine, request);
  EXPECT_EQ(watched.uploads, 2 + 200);
  EXPECT_EQ(watched.replays, 200);
  EXPECT_EQ(watched.waits, 200);  // The end of a replayed decoder is only polled.
  EXPECT_EQ(watched.eager_launches, 200 * kLaunchesAroundGraph);
  EXPECT_LT(watched.uploaded_bytes, 200 * 280);
}

// For each output of a request that stops at its fifth token: the steps submitted by then.
TEST_F(Batching, OnlyAGpuRunsAheadOfTheOutputAndNotOfAFirstToken) {
  Request request = greedy(random_prompt(9, 1), 20);
  request.params.presence_penalty = 2;
  Engine alone(options_);
  request.params.stop_token_ids = {run(alone, request).tokens.at(4)};
  for (const bool defers : {false, true}) {
    auto backend = std::make_unique<WrappedBackend>();
    WrappedBackend& watched = *backend;
    watched.defers = defers;
    Engine engine(options_, std::move(backend));
    watched.uploads = -2;  // the penalties
    std::vector<int> steps;
    std::promise<void> done;
    engine.submit(request, [&](const RequestOutput& output) {
      steps.push_back(watched.uploads);
      if (output.finish != FinishReason::none) done.set_value();
    });
    done.get_future().wait();
    EXPECT_EQ(steps, defers ? std::vector({1, 3, 4, 5, 6}) : std::vector({1, 2, 3, 4, 5}));
  }
}

TEST_F(Batching, EagerModeCapturesNothing) {
  options_.graphs = false;
  auto backend = std::make_unique<WrappedBackend>(true);
  const WrappedBackend& watched = *backend;
  const Engine engine(options_, std::move(backend));
  EXPECT_THAT(watched.captured_rows, ElementsAre());
}

TEST_F(Batching, OnlyRowsThatNeedLogitsReachTheHeadAndScoringIsSliced) {
  auto backend = std::make_unique<WrappedBackend>();
  WrappedBackend& watched = *backend;
  Engine engine(options_, std::move(backend));
  std::vector<int> sampled;
  watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    if (const auto* sample = std::get_if<SampleArgs>(&args)) sampled.push_back(sample->num_tokens);
    launch();
  };
  Request request = greedy(random_prompt(150, 1), 1);
  run(engine, request);
  request.params.prompt_logprobs = 0;
  run(engine, request);
  EXPECT_THAT(sampled, ElementsAre(1, 64, 64, 22));
}

}  // namespace
}  // namespace nybble::testing
