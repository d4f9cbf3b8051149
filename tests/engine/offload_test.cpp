// Experts in host memory give the bits of resident ones.
#include "engine/harness.h"

namespace nybble::testing {
namespace {

constexpr int kLayers = 4;
constexpr int kRouted = 12;
constexpr int kChosen = 3;
constexpr size_t kExpertBytes = 2 * (2 * 16 * 48 + 64 * 16);  // down's 48 rows take two panels

class Offload : public ::testing::Test {
 protected:
  // With a cache of that many experts a layer. The spare places cost two layers' worth.
  EngineOptions offloading(int cached) const {
    EngineOptions options = model_.options();
    options.offloaded_bytes =
        std::max((kLayers * (kRouted - cached) - 2 * kRouted) * kExpertBytes, size_t{1024}) - 1023;
    return options;
  }

  void expect_as_resident(Engine& engine, const std::vector<Request>& requests) const {
    Engine resident(model_.options());
    const std::vector<RequestOutput> outputs = run_together(engine, requests);
    for (size_t i = 0; i < requests.size(); ++i)
      expect_identical(outputs[i], run(resident, requests[i]));
  }

  TinyHybrid model_{/*experts=*/true};
};

TEST_F(Offload, DecodingFetchesInsideItsGraph) {
  for (const int cached : {1, 3, 5}) {
    auto backend = std::make_unique<WrappedBackend>(/*has_graphs=*/true);
    WrappedBackend& watched = *backend;
    watched.defers = true;
    Engine engine(offloading(cached), std::move(backend));
    int capacity = 0;
    watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
      if (const auto* fetch = std::get_if<FetchExpertsArgs>(&args)) capacity = fetch->capacity;
      launch();
    };
    run(engine, greedy({9}, 1));
    const ExpertCounts before = engine.stats().experts;
    watched.replays = 0;
    Engine resident(model_.options());
    expect_identical(run(engine, greedy({5}, 30)), run(resident, greedy({5}, 30)));
    EXPECT_EQ(capacity, cached);
    EXPECT_EQ(watched.replays, 30);
    const ExpertCounts after = engine.stats().experts;
    EXPECT_EQ(after.used - before.used, 30 * kLayers * kChosen);
    EXPECT_GT(after.fetched, before.fetched);
    EXPECT_LT(after.fetched - before.fetched, after.used - before.used);
  }
}

// Prompts of 64 tokens or more are streamed, between decode steps that change the cache.
TEST_F(Offload, LongPromptsAreStreamedAmongDecodes) {
  std::vector<Request> requests;
  for (const int length : {3, 150, 17, 64, 200, 1, 90}) {
    requests.push_back(greedy(random_prompt(length, length), 4 + length % 19));
    requests.back().params.prompt_logprobs = 1;
  }
  EngineOptions options = offloading(4);
  options.max_num_batched_tokens = 100;
  options.max_num_seqs = 3;
  options.speculation = {.method = Speculation::ngram, .shortest_match = 1};
  auto backend = std::make_unique<WrappedBackend>(/*has_graphs=*/true);
  WrappedBackend& watched = *backend;
  watched.defers = true;
  Engine engine(options, std::move(backend));
  int largest_fetch = 0;
  int largest_route = 0;
  watched.intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    if (const auto* fetch = std::get_if<FetchExpertsArgs>(&args))
      largest_fetch = std::max(largest_fetch, fetch->num_tokens);
    if (const auto* route = std::get_if<RouteArgs>(&args))
      largest_route = std::max(largest_route, route->num_tokens);
    launch();
  };
  watched.allocations = 0;
  expect_as_resident(engine, requests);
  EXPECT_LT(largest_fetch, 64);
  EXPECT_GE(largest_route, 64);
  EXPECT_EQ(watched.allocations, 0);
}

// Here the shared expert has a stack of its own, a layer has no experts, or a drafter has some.
TEST(OffloadedCheckpoints, GiveTheBitsOfResidentOnes) {
  for (const char* name : {"qwen35-moe-awq", "qwen35-moe-modelopt", "qwen3-moe-nvfp4", "mtp/moe"}) {
    EngineOptions options = options_for(fixture(name));
    Engine resident(options);
    options.offloaded_bytes = size_t{1} << 30;
    Engine engine(options);
    std::vector<Token> prompt = fixture_tokens(name);
    prompt.resize(std::min<size_t>(prompt.size(), 120));
    expect_identical(run(engine, greedy(prompt, 20)), run(resident, greedy(prompt, 20)));
    EXPECT_GT(engine.stats().experts.fetched, 20) << name;
  }
}

TEST(OffloadedCheckpoints, ADenseModelIsRefused) {
  EXPECT_THAT(error_of([] {
                const TinyHybrid dense;
                EngineOptions offloading = dense.options();
                offloading.offloaded_bytes = 1;
                const Engine engine(offloading);
              }),
              HasSubstr("this model has none"));
}

}  // namespace
}  // namespace nybble::testing
