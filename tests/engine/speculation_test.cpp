// Speculative decoding against the same engine without it, bit for bit.
#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/fixture_text.h"
#include "engine/harness.h"
#include "text/grammar.h"

namespace nybble::testing {
namespace {

using ::testing::HasSubstr;

struct Drafter {
  const char* name;
  const char* model;
  Speculation method;
  int drafts;
  bool graphs;
  int spoiled_percent;  // of the drafts become random tokens
  bool fixed = true;
};

void PrintTo(const Drafter& drafter, std::ostream* out) { *out << drafter.name; }

// Drafters of every quality, so that steps keep all, some and none of their rows.
const Drafter kDrafters[] = {{"good", "mtp/dense", Speculation::mtp, 3, true, 0},
                             {"deep_and_patchy", "mtp/dense", Speculation::mtp, 7, true, 15},
                             {"random", "mtp/dense", Speculation::mtp, 3, true, 100},
                             {"adaptive_eager", "mtp/dense", Speculation::mtp, 4, false, 20, false},
                             {"experts", "mtp/moe", Speculation::mtp, 2, true, 10},
                             {"ngram", "mtp/dense", Speculation::ngram, 5, true, 0}};

class Speculating : public ::testing::TestWithParam<Drafter> {
 protected:
  Speculating() {
    options_.activation_bits = 16;
    options_.kv_format = kBf16Kv;
    options_.max_model_len = 1280;
    options_.max_num_seqs = 5;
    options_.max_num_batched_tokens = 64;
    options_.speculation.method = Speculation::none;
    EngineOptions uncached = options_;
    uncached.prefix_caching = false;
    plain_ = std::make_unique<Engine>(uncached);
  }

  Engine& engine() {
    if (engine_ != nullptr) return *engine_;
    const Drafter& drafter = GetParam();
    auto backend = std::make_unique<WrappedBackend>(drafter.graphs);
    backend_ = backend.get();
    options_.speculation = {
        .method = drafter.method, .drafts = drafter.drafts, .shortest_match = 2};
    engine_ = std::make_unique<Engine>(options_, std::move(backend));
    backend_->intercept = [drafter, count = uint64_t{0}](std::string_view, const OpArgs& args,
                                                         const auto& launch) mutable {
      const auto* advance = std::get_if<AdvanceArgs>(&args);
      for (int row = 0; advance != nullptr && row < advance->count; ++row) {
        if (std::cmp_greater_equal(mix_bits(1, ++count) % 100, drafter.spoiled_percent)) continue;
        const_cast<SampleResult*>(advance->results)[row].token =
            static_cast<Token>(mix_bits(2, count) % 384);
      }
      launch();
    };
    return *engine_;
  }

  Request request(int first, int length, int max_tokens, float temperature = 0) const {
    Request request = greedy({text_.begin() + first, text_.begin() + first + length}, max_tokens);
    request.params.temperature = temperature;
    request.params.seed = first;
    if (GetParam().fixed) request.fixed_drafts = {.whole_vocabulary = first % 4 != 3};
    return request;
  }

  std::vector<RequestOutput> expect_as_plain(const std::vector<Request>& requests) {
    const int64_t drafted = engine().stats().drafts.drafted;
    std::vector<RequestOutput> results = run_together(engine(), requests);
    for (size_t index = 0; index < requests.size(); ++index) {
      SCOPED_TRACE(index);
      const RequestOutput expected = run(*plain_, requests[index]);
      expect_identical(results[index], expected);
      EXPECT_EQ(results[index].text, expected.text);
      EXPECT_EQ(results[index].stop_string, expected.stop_string);
      EXPECT_EQ(results[index].reasoning_tokens, expected.reasoning_tokens);
    }
    EXPECT_TRUE(engine().stats().drafts.drafted > drafted || !GetParam().fixed);
    return results;
  }

  Token token(std::string_view text) const {
    return fixture_text_.tokenizer.encode(text, false).at(0);
  }

  const std::filesystem::path folder_ = fixture(GetParam().model);
  const std::vector<Token> text_ =
      nlohmann::json::parse(std::ifstream(folder_ / "expected.json"))["ids"];
  FixtureText fixture_text_{folder_};
  EngineOptions options_ = options_for(folder_);
  std::unique_ptr<Engine> plain_;
  std::unique_ptr<Engine> engine_;
  WrappedBackend* backend_ = nullptr;
};

INSTANTIATE_TEST_SUITE_P(With, Speculating, ::testing::ValuesIn(kDrafters),
                         [](const auto& drafter) { return drafter.param.name; });

// Each turn resumes from the state that the last one left, wherever its drafts had got to.
TEST_P(Speculating, ThousandsOfGreedyTokensAreTheSameThroughThePrefixCache) {
  std::vector<Request> turns = {request(0, 30, 397), request(40, 70, 402)};
  for (int turn = 0; turn < 3; ++turn) {
    const std::vector<RequestOutput> results = expect_as_plain(turns);
    for (size_t index = 0; index < turns.size(); ++index) {
      std::vector<Token>& prompt = turns[index].prompt;
      if (turn > 0) {
        EXPECT_EQ(results[index].cached_tokens, prompt.size() - 3);
      }
      prompt.insert(prompt.end(), results[index].tokens.begin(), results[index].tokens.end());
      prompt.insert(prompt.end(), {text_[turn], text_[turn + 1]});
      turns[index].params.max_tokens = 390 + turn;
    }
  }
  const DraftCounts counts = engine().stats().drafts;
  const double share = static_cast<double>(counts.accepted) / static_cast<double>(counts.drafted);
  std::printf("  %.3f of the drafts were accepted\n", share);
  EXPECT_EQ(share > 0.3, GetParam().spoiled_percent < 100);
}

TEST_P(Speculating, SeededSamplesAreTheSameInACrowdThatComesAndGoes) {
  std::vector<Request> requests;
  for (int index = 0; index < 12; ++index) {
    requests.push_back(
        request(index, 1 + 11 * index, 20 + 37 * index % 90, index % 3 == 0 ? 0 : 0.9F));
    if (index % 4 == 1) requests.back().params.top_k = 5;
    if (index % 4 == 2) requests.back().params.top_p = 0.8F;
    if (index % 5 == 4) requests.back().params.prompt_logprobs = 1;
  }
  expect_as_plain(requests);
}

TEST_P(Speculating, PreemptedSequencesResumeAtTheirLastAcceptedToken) {
  options_.max_model_len = 320;
  const size_t page_bytes = plain_->info().work.kv_bytes_per_token * kKvBlockTokens;
  options_.kv_cache_bytes = 9 * page_bytes * (GetParam().method == Speculation::mtp ? 2 : 1);
  expect_as_plain(
      {request(0, 20, 300, 1), request(1, 30, 250, 1), request(2, 9, 280), request(4, 40, 200, 1)});
  EXPECT_GT(engine().stats().preemptions, 0);
  EXPECT_EQ(engine().stats().used_pages, 0);
}

TEST_P(Speculating, AnOutputEndsAmongItsDraftsWhereItWouldWithout) {
  std::vector<Request> requests;
  for (const char* stop : {"ings", "og lif", "again", "\"hour", "eeper"}) {
    requests.push_back(request(4, 100, 600, 1));
    requests.back().params.stop = {stop};
    requests.back().params.min_tokens = 7 * static_cast<int>(requests.size());
  }
  for (int max_tokens = 1; max_tokens < 10; ++max_tokens)
    requests.push_back(request(4, 100, max_tokens));
  requests.push_back(request(4, 100, 600, 1));
  requests.back().params.stop_token_ids = {token(".")};
  requests.back().params.min_tokens = 33;
  const std::vector<RequestOutput> results = expect_as_plain(requests);
  EXPECT_EQ(results.back().stop_token, token("."));

  // What the cache kept is the state at the stop, and not that after the drafts.
  for (size_t index = 0; index < 5; ++index) {
    EXPECT_TRUE(results[index].stop_string);
    Request stopped = requests[index];
    const std::vector<Token> output = run(engine(), stopped).tokens;
    stopped.prompt.insert(stopped.prompt.end(), output.begin(), output.end());
    stopped.params.min_tokens = 30;
    EXPECT_EQ(expect_as_plain({stopped})[0].cached_tokens, stopped.prompt.size() - 1);
  }
}

TEST_P(Speculating, PenaltiesCountTheDraftsBeforeEachRow) {
  std::vector<Request> requests = {request(0, 99, 150), request(1, 9, 150), request(3, 50, 150, 1)};
  requests[0].params.frequency_penalty = 0.3F;
  requests[1].params.presence_penalty = 1.5F;
  requests[1].params.logit_bias = {{token(" the"), -2}, {383, 1}};
  requests[2].params.repetition_penalty = 1.4F;
  expect_as_plain(requests);
}

TEST_P(Speculating, GrammarsAndThinkingBudgetsHoldInEachRow) {
  const GrammarSpec sentences{GrammarSpec::Kind::regex,
                              "( (So|At 7,) the (baker|pilot) [a-z ]{9,30}\\.){6}"};
  std::vector<Request> requests;
  for (int index = 0; index < 10; ++index) {
    Request& added = requests.emplace_back(request(index, 120, 200, index % 2 == 0 ? 0 : 1.2F));
    if (index < 7) added.grammar = fixture_text_.compile(*plain_, sentences);
    if (index > 3) added.thinking = {token("<"), token(">"), true, 3 * index};
  }
  EXPECT_EQ(expect_as_plain(requests)[0].finish, FinishReason::stop);
}

TEST_P(Speculating, ADecodeStepLaunchesOnlyGraphsAndAllocatesNothing) {
  if (!GetParam().graphs || GetParam().method != Speculation::mtp) return;
  run(engine(), request(0, 9, 1));
  const int allocations = backend_->allocations;
  const auto eager_launches_for = [&](int first, int tokens) {
    backend_->eager_launches = backend_->downloads = 0;
    run(engine(), request(first, 9, tokens));
    return backend_->eager_launches.load();
  };
  // At either end, the state may have to be settled.
  EXPECT_NEAR(eager_launches_for(20, 200), eager_launches_for(40, 1), 2);
  EXPECT_EQ(backend_->allocations, allocations);
}

TEST(Speculation, NgramsServeAModelWithNoRecurrentState) {
  EngineOptions options = options_for(fixture("llama-nvfp4"));
  options.activation_bits = 16;
  Request request = greedy(random_prompt(20, 1), 200);
  request.params.logit_bias = {{11, 12}, {12, 12}, {13, 12}};
  request.fixed_drafts.emplace();
  Engine plain(options);
  EXPECT_EQ(plain.info().speculation, Speculation::none);
  options.speculation.method = Speculation::ngram;
  Engine engine(options, std::make_unique<WrappedBackend>(true));
  expect_identical(run(engine, request), run(plain, request));
  EXPECT_GT(engine.stats().drafts.accepted, 10);
  EXPECT_LT(engine.stats().drafts.accepted, engine.stats().drafts.drafted);

  options.speculation.method = Speculation::mtp;
  EXPECT_THAT(error_of([&] { Engine{options}; }), HasSubstr("no MTP layer"));
}

}  // namespace
}  // namespace nybble::testing
