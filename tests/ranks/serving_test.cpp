// What an engine does besides plain steps, on two ranks. On the CPU none of it may change a bit.
#include <future>

#include "engine/ranks/rank_devices.h"
#include "ranks/ranked.h"

namespace nybble::testing {
namespace {

EngineOptions hybrid_on_two() {
  EngineOptions options = on_ranks(options_for(fixture("mtp/dense")), 2);
  options.speculation.method = Speculation::none;
  return options;
}

// The fixture itself has too few heads.
EngineOptions mixture_on_two() {
  EngineOptions options = hybrid_on_two();
  options.model = fixture("mtp/moe");
  options.dummy_weights = true;
  options.hf_overrides = R"({"text_config": {"linear_num_value_heads": 2}})";
  return options;
}

// The fixtures' drafters were trained on such text.
std::vector<Token> learned_text(int length) {
  std::vector<Token> text = json_at(fixture("mtp/dense") / "expected.json")["ids"];
  text.resize(length);
  return text;
}

std::vector<Request> mixed_requests() {
  std::vector<Request> requests = {greedy(learned_text(9), 30), greedy(learned_text(37), 22),
                                   greedy(random_prompt(70, 3), 12)};
  requests[1].params.temperature = 0.8F;
  requests[1].params.seed = 5;
  requests[2].params.presence_penalty = 1;
  return requests;
}

TEST(RanksServe, BatchesChunksGraphsAndOverlap) {
  EngineOptions options = hybrid_on_two();
  options.graphs = false;
  Engine plain(options);
  options.graphs = true;
  options.max_num_batched_tokens = 16;
  const WatchedRanks ranks(options, [](int, WrappedBackend& backend) { backend.defers = true; });
  const std::vector<Request> requests = mixed_requests();
  const std::vector<RequestOutput> together = run_together(*ranks.engine, requests);
  for (size_t i = 0; i < requests.size(); ++i)
    expect_identical(together[i], run(plain, requests[i]));
  EXPECT_GT(ranks.backends[1]->replays, 20);
}

TEST(RanksServe, EveryDrafterAsWellAsOneRank) {
  EngineOptions options = hybrid_on_two();
  Engine plain(options);
  for (const SpeculationOptions& speculation : {SpeculationOptions{.method = Speculation::mtp},
                                                {.method = Speculation::ngram, .shortest_match = 1},
                                                block_drafting("dflash"),
                                                block_drafting("dflash2"),
                                                block_drafting("dspark")}) {
    SCOPED_TRACE(speculation_name(speculation.method) + (" " + speculation.model));
    options.speculation = speculation;
    options.speculation.quantized = false;  // Ranks would round their shares each by itself.
    const WatchedRanks two(options);
    Engine one(on_ranks(options, 1));
    for (Engine* engine : {two.engine.get(), &one}) engine->fix_drafts(FixedDrafts{});
    const std::vector<Request> requests = mixed_requests();
    const std::vector<RequestOutput> together = run_together(*two.engine, requests);
    for (size_t i = 0; i < requests.size(); ++i)
      expect_identical(together[i], run(plain, requests[i]));
    run_together(one, requests);
    const int64_t accepted = one.stats().drafts.accepted;
    EXPECT_GT(accepted, 0);
    EXPECT_NEAR(two.engine->stats().drafts.accepted, accepted, accepted / 10.0);
  }
}

TEST(RanksServe, AQuantizedDrafter) {
  EngineOptions options = hybrid_on_two();
  Engine plain(options);
  options.speculation.method = Speculation::mtp;
  Engine drafting(options);
  drafting.fix_drafts(FixedDrafts{});
  const Request request = greedy(learned_text(9), 60);
  expect_identical(run(drafting, request), run(plain, request));
  EXPECT_GT(drafting.stats().drafts.accepted, 15);
}

TEST(RanksServe, Images) {
  for (const char* name : {"idefics3", "gemma4-vision", "gemma4-unified-vision"}) {
    const EngineOptions options = options_for(fixture(name));
    Engine one(on_ranks(options, 1));
    const WatchedRanks two(on_ranks(options, 2));
    const Request request = image_request(name, 0);
    EXPECT_LT(logprob_error(*two.engine, request, prompt_logprobs(one, request)).mean, 0.004);
  }
}

// Here the ranks share the embedding too, which an image's rows overwrite.
TEST(RanksServe, ImagesWithMrope) {
  EngineOptions options = options_for(fixture("qwen35-vision"));
  options.dummy_weights = true;
  nlohmann::json config = json_at(fixture("qwen35-vision") / "config.json");
  config["text_config"]["hidden_size"] = config["vision_config"]["out_hidden_size"] = 128;
  config["text_config"]["linear_num_value_heads"] = 2;
  options.hf_overrides = config.dump();
  Engine one(on_ranks(options, 1));
  const WatchedRanks two(on_ranks(options, 2));
  const Request request = image_request("qwen35-vision", 0);
  EXPECT_LT(logprob_error(*two.engine, request, prompt_logprobs(one, request)).mean, 0.004);
}

TEST(RanksServe, OffloadedExpertsWithDrafts) {
  EngineOptions options = mixture_on_two();
  Engine resident(options);
  options.speculation.method = Speculation::mtp;
  options.offloaded_bytes = size_t{1} << 30;
  const WatchedRanks offloaded(options);
  const Request request = greedy(random_prompt(150, 1), 8);
  expect_identical(run(*offloaded.engine, request), run(resident, request));
  EXPECT_GT(offloaded.engine->stats().experts.fetched, 0);
  EXPECT_GT(offloaded.backends[1]->side_copies, 0);
}

TEST(RanksServe, DraftsOnSeveralStreamsWithSparseAttention) {
  EngineOptions options = mixture_on_two();
  options.model = fixture("qwen4");
  Engine plain(options);
  options.speculation.method = Speculation::mtp;
  const WatchedRanks drafting(options);
  drafting.engine->fix_drafts(FixedDrafts{});
  const Request request = greedy(random_prompt(40, 1), 12);
  expect_identical(run(*drafting.engine, request), run(plain, request));
  EXPECT_GT(drafting.engine->stats().drafts.drafted, 0);
}

class RankTiers : public ::testing::Test {
 protected:
  RankTiers() {
    // Each rank has other keys and values, and another state.
    options_.dummy_weights = true;
    options_.hf_overrides =
        R"({"text_config": {"num_attention_heads": 3, "num_key_value_heads": 3}})";
    Engine fresh(options_);
    expected_ = run(fresh, request_);
    options_.max_num_seqs = 2;
    options_.kv_cache_bytes = 300 << 10;
    options_.offload.host_bytes = 64 << 20;
  }

  void expect_hit(Engine& engine) {
    const RequestOutput output = run(engine, request_);
    expect_identical(output, expected_);
    EXPECT_GE(output.cached_tokens, 96);
    EXPECT_GE(engine.stats().tiers.restored_tokens, 96);
  }

  EngineOptions options_ = hybrid_on_two();
  Request request_ = greedy(random_prompt(130, 1), 6);
  RequestOutput expected_;
};

TEST_F(RankTiers, AnEvictedPrefixReturnsToEveryRank) {
  const WatchedRanks ranks(options_);
  run(*ranks.engine, request_);
  for (int seed = 2; seed < 8; ++seed) run(*ranks.engine, greedy(random_prompt(200, seed), 1));
  expect_hit(*ranks.engine);
  EXPECT_GT(ranks.backends[1]->side_copies, 0);
}

TEST_F(RankTiers, TheDiskServesOnlyAsManyRanks) {
  const TempDir disk;
  options_.offload.folder = disk.path();
  run(*WatchedRanks(options_).engine, request_);
  expect_hit(*WatchedRanks(options_).engine);
  options_.kv_cache_bytes.reset();
  EXPECT_EQ(run(*WatchedRanks(on_ranks(options_, 1)).engine, request_).cached_tokens, 0);
}

TEST_F(RankTiers, PrefixesOutlastSleep) {
  options_.sleep.enabled = true;
  Engine engine(options_);
  run(engine, request_);
  std::promise<std::string> woken;
  engine.sleep({}, [](const auto& result) { EXPECT_EQ(result.error, ""); });
  engine.wake_up({}, [&](const auto& result) { woken.set_value(result.error); });
  ASSERT_EQ(woken.get_future().get(), "");
  expect_hit(engine);
}

TEST(RankDevices, FollowBothFlags) {
  using ::testing::ElementsAre;
  using ::testing::HasSubstr;
  const auto devices = [](const char* device, int ranks) {
    return rank_devices({.device = device, .parallel = {.ranks = ranks}});
  };
  EXPECT_THAT(devices("cuda", 1), ElementsAre("cuda"));
  EXPECT_THAT(devices("cuda", 2), ElementsAre("cuda:0", "cuda:1"));
  EXPECT_THAT(devices("hip:2", 2), ElementsAre("hip:2", "hip:3"));
  EXPECT_THAT(devices("cuda:0,0", 1), ElementsAre("cuda:0", "cuda:0"));
  EXPECT_THAT(devices("cuda:3,1", 2), ElementsAre("cuda:3", "cuda:1"));
  EXPECT_THAT(devices("cpu", 2), ElementsAre("cpu", "cpu"));
  EXPECT_THAT(error_of([&] { devices("cuda:0,1", 4); }),
              HasSubstr("lists 2 GPUs, and --tensor-parallel-size is 4"));
  EXPECT_THAT(error_of([&] { devices("cpu", 9); }), HasSubstr("between 1 and 8, not 9"));
  for (const char* bad : {"cuda:0,", "cuda:,1", "cuda:0,x", "cuda:0,-1"}) {
    EXPECT_THAT(error_of([&] { open_first_rank({.device = bad}); }), HasSubstr("unknown device"));
  }
}

}  // namespace
}  // namespace nybble::testing
