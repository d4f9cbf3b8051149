// What equal output cannot show: that drafts are good, how many are tried, and that a wrong rule of
// acceptance would be seen.
#include <nlohmann/json.hpp>

#include <array>
#include <cmath>
#include <fstream>
#include <numeric>

#include "engine/harness.h"
#include "engine/speculation/context_index.h"

namespace nybble::testing {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr FixedDrafts kWholeVocabulary{.whole_vocabulary = true};

json expectations(const std::string& model) {
  return json::parse(std::ifstream(fixture(model) / "expected.json"));
}

Request continuing(const std::string& model, int prompt_tokens, int max_tokens) {
  const std::vector<Token> text = fixture_tokens(model);
  return greedy({text.begin(), text.begin() + prompt_tokens}, max_tokens);
}

// From when it is ready, since the self-check would notice.
std::unique_ptr<Engine> intercepted(const EngineOptions& options,
                                    WrappedBackend::Interceptor intercept, bool defers = false) {
  auto backend = std::make_unique<WrappedBackend>(true);
  backend->defers = defers;
  WrappedBackend& watched = *backend;
  auto engine = std::make_unique<Engine>(options, std::move(backend));
  watched.intercept = std::move(intercept);
  return engine;
}

template <class T>
T& writable(const T& value) {
  return const_cast<T&>(value);
}

// Of the first span, once its drafts have been accepted.
int context_len(const AdvanceArgs& args) { return args.slots.states[args.spans->slot].context_len; }

// Makes the model write the passage and the drafter choose as PyTorch did, and compares the logits
// of each draft. So steps reject drafts wherever the passage is a surprise.
struct PassageFollower {
  const json expected;
  const std::vector<Token> text = expected["ids"];
  const float* logits = nullptr;
  std::array<std::vector<double>, 3> errors;

  void operator()(std::string_view /*name*/, const OpArgs& args,
                  const std::function<void()>& launch) {
    if (const auto* sample = std::get_if<SampleArgs>(&args)) logits = sample->logits;
    if (const auto* accept = std::get_if<AcceptArgs>(&args)) {
      const StepSpan& span = *accept->spans;
      for (int row = 0; row < span.num_sampled; ++row) {
        writable(accept->samples[row]).token =
            text.at(accept->step.positions[span.first_scored + row] + 1);
      }
    }
    if (const auto* advance = std::get_if<AdvanceArgs>(&args)) {
      const int pass = advance->draft;
      const int position = context_len(*advance) - 1;
      const std::vector<Token> tokens = expected["tokens"][position][pass];
      for (size_t i = 0; i < tokens.size(); ++i) {
        errors[pass].push_back(
            std::abs(logits[tokens[i]] - expected["logits"][position][pass][i].get<double>()));
      }
      writable(*advance->samples).token = tokens[0];
    }
    launch();
  }
};

class MtpLayer : public ::testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Model, MtpLayer, ::testing::Values("mtp/dense", "mtp/moe"),
                         [](const auto& model) { return model.param + 4; });

void expect_the_logits_of_pytorch(const std::string& model) {
  EngineOptions options = options_for(fixture(model));
  options.activation_bits = 16;
  options.max_num_batched_tokens = 8;  // The prompt takes several steps.
  options.speculation.quantized = false;
  PassageFollower follower{expectations(model)};
  const auto engine = intercepted(options, std::ref(follower));
  Request request = continuing(model, 21, 115);
  engine->fix_drafts(kWholeVocabulary);
  run(*engine, request);

  for (const std::vector<double>& errors : follower.errors) {
    ASSERT_GT(errors.size(), 90);
    const double mean =
        std::reduce(errors.begin(), errors.end()) / static_cast<double>(errors.size());
    std::printf("  mean error %.4f\n", mean);
    EXPECT_LT(mean, 0.03);
  }
  const DraftCounts counts = engine->stats().drafts;
  EXPECT_GT(counts.accepted_at[2], 5);
  EXPECT_LT(counts.accepted, counts.drafted - 10);
}

TEST_P(MtpLayer, GivesTheLogitsThatPyTorchDoes) { expect_the_logits_of_pytorch(GetParam()); }
TEST(MtpOnStreams, GivesTheLogitsThatPyTorchDoes) { expect_the_logits_of_pytorch("qwen4"); }

// With the defaults: drafts from NVFP4 copies, at a depth and from a vocabulary that adapt. On a
// CPU, more rows cost so small a mixture too much for that.
TEST_P(MtpLayer, IsOnByDefaultAndItsDraftsAreAcceptedAtAnyTemperature) {
  for (const float temperature : {0.0F, 1.0F}) {
    Engine engine(options_for(fixture(GetParam())));
    EXPECT_EQ(engine.info().speculation, Speculation::mtp);
    Request request = continuing(GetParam(), 30, 220);
    request.params.temperature = temperature;
    if (engine.info().work.routed_expert_bytes > 0) engine.fix_drafts(kWholeVocabulary);
    run(engine, request);
    const DraftCounts counts = engine.stats().drafts;
    std::printf("  %ld of %ld drafts accepted\n", counts.accepted, counts.drafted);
    EXPECT_GT(counts.accepted, 70);
    EXPECT_GT(counts.accepted, 0.7 * counts.drafted);
  }
}

TEST(DraftDepth, FallsToZeroWhileDraftsFailAndComesBackWhenTheyDoNot) {
  constexpr int kTurn = 330;
  int passes[2] = {};
  int verified[2] = {};
  EngineOptions options = options_for(fixture("mtp/dense"));
  options.max_model_len = 1024;
  const auto engine =
      intercepted(options, [&](std::string_view, const OpArgs& args, const auto& launch) {
        if (const auto* advance = std::get_if<AdvanceArgs>(&args)) {
          const bool late = context_len(*advance) > kTurn;
          ++passes[late ? 1 : 0];
          if (!late) writable(*advance->samples).token = 0;
        }
        if (const auto* accept = std::get_if<AcceptArgs>(&args)) {
          verified[*accept->step.positions >= kTurn ? 1 : 0] += accept->spans->num_drafts;
        }
        launch();
      });
  run(*engine, continuing("mtp/dense", 30, 600));
  EXPECT_LT(verified[0], 10);
  EXPECT_LT(passes[0], 300 / 6);
  EXPECT_GT(verified[1], 100);
}

TEST(DraftDepth, AStepInFlightDoesNotMakeAUselessDrafterLastLonger) {
  const auto drafts_verified = [](bool defers) {
    const auto spoil = [](std::string_view, const OpArgs& args, const auto& launch) {
      if (const auto* advance = std::get_if<AdvanceArgs>(&args))
        writable(*advance->samples).token = 0;
      launch();
    };
    const auto engine = intercepted(options_for(fixture("mtp/dense")), spoil, defers);
    run(*engine, continuing("mtp/dense", 30, 60));
    return engine->stats().drafts.drafted;
  };
  const auto one_at_a_time = drafts_verified(false);
  EXPECT_GT(one_at_a_time, 0);
  EXPECT_EQ(drafts_verified(true), one_at_a_time);
}

// Pearson's statistic for how often each of the four likeliest tokens was drawn, against the
// model's own probabilities. The drafts are greedy, so that they often differ from the samples.
double chi_square_of_ranks(bool takes_a_draft_that_is_likeliest) {
  constexpr int kKept = 4;
  constexpr float kTemperature = 2;
  const auto intercept = [&](std::string_view, const OpArgs& args, const auto& launch) {
    const auto* accept = std::get_if<AcceptArgs>(&args);
    if (accept == nullptr) return launch();
    for (int row = 0; takes_a_draft_that_is_likeliest && row < accept->spans->num_drafts; ++row) {
      const Token draft = accept->step.tokens[row + 1];
      if (accept->samples[row].top_tokens[0] == draft) writable(accept->samples[row]).token = draft;
    }
    launch();
    accept->step.settings->temperature = 0;
  };
  const auto engine = intercepted(options_for(fixture("mtp/dense")), intercept);
  engine->fix_drafts(kWholeVocabulary);
  std::array<double, kKept> drawn{};
  std::array<double, kKept> expected{};
  for (int seed = 0; seed < 20; ++seed) {
    Request request = continuing("mtp/dense", 20, 200);
    request.params.temperature = kTemperature;
    request.params.top_k = request.params.logprobs.emplace(kKept);
    request.params.seed = seed;
    for (const TokenLogprobs& step : run(*engine, request).logprobs) {
      double total = 0;
      for (const ScoredToken& top : step.top) total += std::exp(top.logprob / kTemperature);
      for (int rank = 0; rank < kKept; ++rank) {
        expected[rank] += std::exp(step.top[rank].logprob / kTemperature) / total;
        drawn[rank] += step.top[rank].token == step.chosen.token ? 1 : 0;
      }
    }
  }
  EXPECT_GT(engine->stats().drafts.accepted, 1000);
  double statistic = 0;
  for (int rank = 0; rank < kKept; ++rank)
    statistic += std::pow(drawn[rank] - expected[rank], 2) / expected[rank];
  std::printf("  chi-square %.1f\n", statistic);
  return statistic;
}

TEST(SpeculativeSampling, FollowsTheModelsDistributionAndABiasedRuleDoesNot) {
  constexpr double kOneInAThousand = 16.27;  // with three degrees of freedom
  EXPECT_LT(chi_square_of_ranks(false), kOneInAThousand);
  EXPECT_GT(chi_square_of_ranks(true), kOneInAThousand);
}

TEST(ContextIndex, ContinuesTheLongestMatchAndThenTheLatest) {
  const auto continuation = [](std::vector<Token> text, int shortest, int longest) {
    return ContextIndex().continuation(text, shortest, longest, 3);
  };
  const std::vector<Token> text = {1, 2, 3, 4, 5, 6, 9, 2, 3, 7, 8, 0, 1, 2, 3};
  EXPECT_THAT(continuation(text, 2, 5), ElementsAre(4, 5, 6));
  EXPECT_THAT(continuation(text, 2, 2), ElementsAre(7, 8, 0));
  EXPECT_THAT(continuation(text, 4, 5), IsEmpty());
  EXPECT_THAT(continuation({5, 6, 5, 6}, 2, 4), ElementsAre(5, 6, 5));
  EXPECT_THAT(continuation({5}, 1, 1), IsEmpty());
}

TEST(ContextIndex, AgreesWithAPlainSearchAsTheTextGrows) {
  ContextIndex index;
  std::vector<Token> text;
  for (int size = 1; size < 700; ++size) {
    text.push_back(static_cast<Token>(mix_bits(3, size) % 6));
    std::vector<Token> expected;
    for (int end = 3; end < size; ++end) {
      if (std::equal(text.end() - 3, text.end(), text.begin() + end - 3)) expected = {text[end]};
    }
    ASSERT_EQ(index.continuation(text, 3, 3, 1), expected) << size;
  }
}

}  // namespace
}  // namespace nybble::testing
