// Prompts with images: against transformers, and the same bits however the engine gets to them.
#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/harness.h"

namespace nybble::testing {
namespace {

constexpr const char* kQwenVision = "qwen35-vision";
constexpr Token kImagePad = 380;
// The widest that a text fixture has.
constexpr LogprobError kImageBound{.mean = 0.0165, .worst = 0.12};

EngineOptions image_options(const std::string& name = kQwenVision) {
  EngineOptions options = options_for(fixture(name));
  options.max_model_len = 512;
  return options;
}

// Text, and after each stretch of it an image of 5 x 4 tokens with that seed.
Request with_pictures(const std::vector<int>& seeds, int max_tokens, uint64_t text_seed = 0) {
  Request request = greedy({}, max_tokens);
  const std::vector<Token> text = random_prompt(21, text_seed);
  for (const int seed : seeds) {
    request.prompt.insert(request.prompt.end(), text.begin(), text.end());
    request.images.push_back(
        {static_cast<int>(request.prompt.size()), 20, picture({40, 32}, seed)});
    request.prompt.resize(request.images.back().end(), kImagePad);
  }
  request.prompt.insert(request.prompt.end(), text.begin(), text.end());
  return request;
}

// Counts the images that it encodes. As a GPU's, its graphs hold their arguments.
struct WatchedEngine {
  int encoded = 0;
  WrappedBackend* backend = nullptr;
  Engine engine;

  explicit WatchedEngine(const EngineOptions& options, bool defers = false)
      : engine(options, make_backend(defers)) {
    encoded = 0;
  }

 private:
  std::unique_ptr<Backend> make_backend(bool defers) {
    auto made = std::make_unique<WrappedBackend>(/*has_graphs=*/true);
    backend = made.get();
    made->defers = defers;
    made->intercept = [this](std::string_view name, const OpArgs&, const auto& launch) {
      if (name == "patchify") ++encoded;
      launch();
    };
    return made;
  }
};

RequestOutput run_alone(const Request& request, const std::string& name = kQwenVision) {
  Engine engine(image_options(name));
  return run(engine, request);
}

class ImageAccuracy : public ::testing::TestWithParam<std::string> {
 protected:
  static LogprobError error_with(const std::string& overrides) {
    EngineOptions options = image_options(GetParam());
    options.hf_overrides = overrides;
    Engine engine(options);
    return logprob_error(engine, image_request(GetParam(), 0), image_logprobs(GetParam()));
  }
};

TEST_P(ImageAccuracy, MatchesTransformersUntilItIsMutated) {
  const LogprobError error = error_with("");
  EXPECT_LE(error.mean, kImageBound.mean);
  EXPECT_LE(error.worst, kImageBound.worst);

  const auto config = nlohmann::json::parse(std::ifstream(fixture(GetParam()) / "config.json"));
  std::vector<const char*> mutations = {R"({"vision_config": {"layer_norm_eps": 0.5}})"};
  if (GetParam() != "idefics3") {
    mutations = {R"({"vision_config": {"rope_parameters": {"rope_theta": 100}}})",
                 R"({"text_config": {"rope_parameters": {"mrope_section": [13, 1, 2]}}})",
                 R"({"text_config": {"rope_parameters": {"mrope_section": [13, 3, 0]}}})"};
  }
  for (const char* mutation : mutations) {
    nlohmann::json changed = config;
    changed.merge_patch(nlohmann::json::parse(mutation));
    EXPECT_GT(error_with(changed.dump()).mean, kImageBound.mean) << mutation;
  }
}

// Each token is decoded, and then scored as part of a prompt.
TEST_P(ImageAccuracy, DecodingGoesOnFromThePromptsPositions) {
  Request request = image_request(GetParam(), 12);
  const RequestOutput decoded = run_alone(request, GetParam());
  request.prompt.insert(request.prompt.end(), decoded.tokens.begin(), decoded.tokens.end());
  request.params.prompt_logprobs = 0;
  const std::vector<TokenLogprobs> scores = run_alone(request, GetParam()).prompt_logprobs;
  ASSERT_EQ(decoded.logprobs.size(), 12);
  for (size_t i = 0; i < 12; ++i) {
    EXPECT_EQ(decoded.logprobs[i].chosen.logprob, scores[scores.size() - 12 + i].chosen.logprob);
  }
}

TEST_P(ImageAccuracy, ChunksGiveTheSameBitsAndEncodeEachImageOnce) {
  Request request = image_request(GetParam(), 5);
  request.params.prompt_logprobs = 1;
  const RequestOutput whole = run_alone(request, GetParam());
  for (const int tokens : {1, 7, 50}) {
    EngineOptions options = image_options(GetParam());
    options.max_num_batched_tokens = tokens;
    WatchedEngine watched(options, /*defers=*/tokens == 7);
    expect_identical(run(watched.engine, request), whole);
    EXPECT_EQ(watched.encoded, 3);
  }
}

INSTANTIATE_TEST_SUITE_P(All, ImageAccuracy,
                         ::testing::Values(kQwenVision, "qwen35-moe-vision", "qwen4", "idefics3"),
                         [](const auto& test) {
                           std::string name = test.param;
                           std::ranges::replace(name, '-', '_');
                           return name;
                         });

// Its images have 77, 12 and 25 tokens, which see one another.
constexpr const char* kGemmaVision = "gemma4-vision";

void expect_right_until_mutated(const char* name, std::vector<const char*> patches) {
  const auto error_with = [&](const char* patch) {
    auto config = nlohmann::json::parse(std::ifstream(fixture(name) / "config.json"));
    config.merge_patch(nlohmann::json::parse(patch));
    const TempDir copy;
    std::filesystem::copy(fixture(name), copy.path());
    std::ofstream(copy.path() / "config.json") << config;
    EngineOptions options = image_options(name);
    options.model = copy.path();
    Engine engine(options);
    return logprob_error(engine, image_request(name, 0), image_logprobs(name));
  };
  const LogprobError error = error_with("{}");
  EXPECT_LE(error.mean, kImageBound.mean);
  EXPECT_LE(error.worst, kImageBound.worst);
  patches.insert(patches.end(), {R"({"text_config": {"use_bidirectional_attention": null}})",
                                 R"({"text_config": {"sliding_window": 30}})",
                                 R"({"vision_config": {"rms_norm_eps": 0.5}})"});
  for (const char* patch : patches) EXPECT_GT(error_with(patch).mean, kImageBound.mean) << patch;
}

TEST(WholeImages, MatchTransformersUntilTheyAreMutated) {
  expect_right_until_mutated(kGemmaVision,
                             {R"({"vision_config": {"rope_parameters": {"rope_theta": 1000}}})"});
}

// The fixture's script has shown that each of the embedder's tensors matters more than the bound.
TEST(WholeImages, WithoutAVitMatchTransformersUntilTheyAreMutated) {
  expect_right_until_mutated("gemma4-unified-vision", {});
}

// Steps are too small for two of the prompts' first images, and would end inside each.
TEST(WholeImages, GiveTheSameBitsInChunksAndBesideOtherRequests) {
  std::vector<Request> requests = {greedy(random_prompt(9, 1), 60)};
  for (const int skipped : {0, 20, 7}) {
    Request& request = requests.emplace_back(image_request(kGemmaVision, 5));
    request.prompt.erase(request.prompt.begin(), request.prompt.begin() + skipped);
    for (ImageSpan& image : request.images) image.offset -= skipped;
  }
  for (const int tokens : {83, 101, 120}) {
    EngineOptions options = image_options(kGemmaVision);
    options.max_num_seqs = 4;
    options.max_num_batched_tokens = tokens;
    WatchedEngine watched(options, /*defers=*/tokens == 101);
    const std::vector<RequestOutput> results = run_together(watched.engine, requests);
    for (size_t i = 0; i < requests.size(); ++i)
      expect_identical(results[i], run_alone(requests[i], kGemmaVision));
  }
}

// The image lies across the end of the first block. Prompts of growing length evict more and more
// of its blocks, from the last.
TEST(WholeImages, ResumeFromAPrefixThatEndsAmongThem) {
  Request request = image_request(kGemmaVision, 1);
  request.images.resize(1);
  request.prompt.resize(request.images[0].end() + 1);
  const RequestOutput expected = run_alone(request, kGemmaVision);
  EngineOptions options = image_options(kGemmaVision);
  options.kv_cache_bytes = 10 * kKvBlockTokens * Engine(options).info().work.kv_bytes_per_token;
  std::vector<int> hits;
  for (int length = 30; length < 500; length += 32) {
    Engine engine(options);
    run(engine, request);
    run(engine, greedy(random_prompt(length, 1), 1));
    const RequestOutput again = run(engine, request);
    expect_identical(again, expected);
    hits.push_back(again.cached_tokens);
  }
  EXPECT_THAT(hits, ::testing::Contains(kKvBlockTokens));
}

TEST(WholeImages, AreNoLargerThanAStep) {
  EngineOptions options = image_options(kGemmaVision);
  options.max_num_seqs = 4;
  options.max_num_batched_tokens = 64;
  Engine engine(options);
  const ImageProcessing& processing = engine.info().model.images.value();
  EXPECT_EQ(processing.tokens_within(processing.max_pixels), 60);
  EXPECT_THAT(error_of([&] { run(engine, image_request(kGemmaVision, 1)); }),
              HasSubstr("132 x 84"));
}

TEST(Images, TwoOfOneSizeShareOnlyTheTextBeforeThem) {
  for (const char* name : {kQwenVision, "idefics3"}) {
    Engine engine(image_options(name));
    Request request = image_request(name, 4);
    const RequestOutput first = run(engine, request);
    for (const int index : {2, 0}) {
      ImageSpan& image = request.images[index];
      image.view = picture(image.view->pixels.size, 9);
      const RequestOutput other = run(engine, request);
      EXPECT_LE(other.cached_tokens, image.offset);
      EXPECT_NE(other.logprobs[0].chosen.logprob, first.logprobs[0].chosen.logprob);
      expect_identical(other, run_alone(request, name));
    }
  }
}

TEST(Images, PlaceholdersWithoutAnImageShareNothingWithOne) {
  Engine engine(image_options("idefics3"));
  Request request = image_request("idefics3", 3);
  run(engine, request);
  const int offset = request.images.front().offset;
  request.images.clear();
  EXPECT_EQ(run(engine, request).cached_tokens, offset);
}

TEST(Images, OneInTheHistoryIsNotEncodedAgain) {
  WatchedEngine watched(image_options());
  run(watched.engine, with_pictures({1, 2}, 3));
  EXPECT_EQ(watched.encoded, 2);

  const Request next_turn = with_pictures({1, 2, 3}, 3);
  const RequestOutput output = run(watched.engine, next_turn);
  EXPECT_GE(output.cached_tokens, next_turn.images[1].end());
  EXPECT_EQ(watched.encoded, 3);
  expect_identical(output, run_alone(next_turn));

  // The prefix is lost, and the embeddings are not.
  const Request rewritten = with_pictures({3, 1, 2}, 3, /*text_seed=*/1);
  expect_identical(run(watched.engine, rewritten), run_alone(rewritten));
  EXPECT_EQ(watched.encoded, 3);

  Request salted = rewritten;
  salted.cache_salt = "another user";
  run(watched.engine, salted);
  EXPECT_EQ(watched.encoded, 6);
}

TEST(Images, APromptResumesFromTheMiddleOfOne) {
  EngineOptions options = image_options("idefics3");
  options.max_num_batched_tokens = 7;
  const Request request = image_request("idefics3", 3);
  Engine engine(options);
  // Only whole images can be in a prompt, so the first request is cut off by a cancel.
  std::promise<void> cut;
  RequestId victim = 0;
  engine.submit(greedy({1}, 0), [&](const RequestOutput&) {
    engine.submit(greedy({2}, 4), [&](const RequestOutput& output) {
      if (output.finish == FinishReason::none) return;
      engine.cancel(victim);
      cut.set_value();
    });
    victim = engine.submit(request, [](const RequestOutput&) {});
  });
  cut.get_future().wait();
  const RequestOutput output = run(engine, request);
  EXPECT_GT(output.cached_tokens, request.images[0].offset);
  EXPECT_LT(output.cached_tokens, request.images[0].end());
  expect_identical(output, run_alone(request, "idefics3"));
}

// There are more images than the encoder cache holds, and fewer KV blocks than the requests need.
TEST(Images, ACrowdUnderPreemptionGetsWhatEachWouldAlone) {
  std::vector<Request> requests;
  for (int i = 0; i < 8; ++i) {
    Request& request = requests.emplace_back(with_pictures({i, 20 + i % 3, 40 + i}, 90, i));
    request.params.temperature = 1;
    request.params.seed = i;
  }
  EngineOptions options = image_options();
  options.max_model_len = 256;
  options.max_num_batched_tokens = 64;
  options.kv_cache_bytes = 11 * kKvBlockTokens * Engine(options).info().work.kv_bytes_per_token;
  WatchedEngine watched(options, /*defers=*/true);
  watched.backend->allocations = 0;
  const std::vector<RequestOutput> outputs = run_together(watched.engine, requests);
  EXPECT_GT(watched.engine.stats().preemptions, 0);
  EXPECT_GT(watched.encoded, 19);
  EXPECT_EQ(watched.backend->allocations, 0);
  for (size_t i = 0; i < requests.size(); ++i) expect_identical(outputs[i], run_alone(requests[i]));
}

TEST(Images, DraftsChangeNothingAndGoOnFromTheSamePositions) {
  const Request request = image_request(kQwenVision, 24);
  EngineOptions options = image_options();
  options.dummy_weights = true;
  options.hf_overrides = R"({"mtp_num_hidden_layers": 1})";
  options.speculation.method = Speculation::none;
  Engine plain(options);
  const RequestOutput expected = run(plain, request);

  // The images have 77, 27 and 25 tokens, and longer sides of 11, 9 and 5.
  constexpr int kShift = 25 - 129;
  for (const Speculation method : {Speculation::mtp, Speculation::ngram}) {
    options.speculation = {.method = method, .shortest_match = 1};
    WatchedEngine watched(options);
    watched.engine.fix_drafts(FixedDrafts{});
    std::set<int> shifts;
    watched.backend->intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
      const auto* rope = std::get_if<RopeCacheArgs>(&args);
      if (rope != nullptr && rope->positions[0] >= std::ssize(request.prompt)) {
        shifts.insert(rope->position(0, 1) - rope->positions[0]);
      }
      launch();
    };
    expect_identical(run(watched.engine, request), expected);
    EXPECT_GT(watched.engine.stats().drafts.drafted, 0);
    EXPECT_THAT(shifts, ElementsAre(kShift));
  }
}

TEST(Images, ABlockDrafterChangesNothingAndTakesPlainPositions) {
  const Request request = image_request(kQwenVision, 24);
  EngineOptions options = image_options();
  options.dummy_weights = true;
  options.speculation.method = Speculation::none;
  Engine plain(options);
  const Json text = Json::read_if_exists(fixture(kQwenVision) / "config.json")["text_config"];
  Json config = Json::read_if_exists(fixture("drafters/dflash2") / "config.json");
  config.update({{"hidden_size", text["hidden_size"]},
                 {"vocab_size", text["vocab_size"]},
                 {"num_target_layers", text["num_hidden_layers"]}});
  config.set("dflash_config", config["dflash_config"].with("mask_token_id", 3));
  const TempDir drafter;
  std::ofstream(drafter.path() / "config.json") << config.dump();
  options.speculation = {.method = Speculation::dflash, .model = drafter.path()};
  WatchedEngine watched(options);
  watched.engine.fix_drafts(FixedDrafts{});
  std::set<int> shifts;
  watched.backend->intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    const auto* rope = std::get_if<RopeCacheArgs>(&args);
    for (int row = 0; rope != nullptr && !rope->shape.causal && row < rope->num_tokens; ++row) {
      shifts.insert(rope->position(row, 0) - rope->positions[row]);
    }
    launch();
  };
  expect_identical(run(watched.engine, request), run(plain, request));
  EXPECT_GT(watched.engine.stats().drafts.drafted, 0);
  EXPECT_THAT(shifts, ElementsAre(0));
}

TEST(Images, ThoseThatTheTowerCannotTakeAreRefused) {
  const Engine engine(image_options());
  const auto refusal = [&](const std::function<void(Request&)>& change) {
    Request request = with_pictures({1, 2}, 1);
    change(request);
    return error_of([&] { engine.validate(request); });
  };
  EXPECT_THAT(refusal([](Request& r) {
                r.images[0].view = picture({41, 32}, 0);
              }),
              HasSubstr("41 x 32 has not been resized"));
  EXPECT_THAT(refusal([](Request& r) {
                r.images[0].view = picture({136, 128}, 0);
              }),
              HasSubstr("at most 16384 pixels"));
  EXPECT_THAT(refusal([](Request& r) { --r.images[0].length; }), HasSubstr("19 tokens"));
  EXPECT_THAT(refusal([](Request& r) { r.images[1].offset = 40; }), HasSubstr("overlaps"));
  EXPECT_THAT(refusal([](Request& r) { r.prompt.resize(r.images[1].end()); }),
              HasSubstr("ends with an image"));
}

TEST(Images, WithoutAUsableTowerTextIsServedAsBefore) {
  const Request text = greedy(random_prompt(70, 3), 5);
  EngineOptions off = image_options();
  off.images.enabled = false;
  EngineOptions faulty = image_options();
  auto config = nlohmann::json::parse(std::ifstream(fixture(kQwenVision) / "config.json"));
  config["vision_config"]["depth"] = 1;  // The second block's tensors would go unused.
  faulty.hf_overrides = config.dump();
  for (const EngineOptions& options : {off, faulty}) {
    Engine engine(options);
    EXPECT_FALSE(engine.info().model.images);
    EXPECT_THAT(error_of([&] { engine.validate(with_pictures({1}, 1)); }),
                HasSubstr("no vision tower is loaded"));
    expect_identical(run(engine, text), run_alone(text));
  }
}

}  // namespace
}  // namespace nybble::testing
