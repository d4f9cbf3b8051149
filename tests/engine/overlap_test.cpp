// Random workloads with two steps in flight, against one request at a time with no drafts and no
// prefix cache, bit for bit.
#include <map>
#include <random>
#include <set>

#include "engine/fixture_text.h"
#include "engine/harness.h"
#include "text/utf8.h"

namespace nybble::testing {
namespace {

struct Setting {
  const char* name;
  const char* model;
  Speculation method;
  const char* block_drafter = nullptr;
};

void PrintTo(const Setting& setting, std::ostream* out) { *out << setting.name; }

// A request, what it gives alone, and when it comes and goes.
struct Visit {
  Request request;
  RequestOutput expected;
  int follows = -1;        // the visit whose outputs let it in; -1 is there from the start
  size_t arrives_at = 0;   // when that one has this many tokens, or has ended
  size_t cancels_at = -1;  // likewise, of its own tokens
  RequestId id = 0;
  RequestOutput actual;
  bool is_over = false;
};

// Submits and cancels from the output handlers, so a seed always gives the same steps.
class Traffic {
 public:
  Traffic(Engine& engine, std::vector<Visit>& visits) : engine_(engine), visits_(visits) {
    engine.submit(greedy({1}, 0), [this](const RequestOutput&) { admit_after(-1); });
    done_.get_future().wait();
    run(engine, greedy({1}, 0));  // The last cancellation has been read by its end.
  }

 private:
  void admit_after(int index) {
    for (int next = index + 1; next < std::ssize(visits_); ++next) {
      Visit& visit = visits_[next];
      if (visit.id != 0 || visit.follows != index) continue;
      if (index >= 0 && !visits_[index].is_over &&
          visits_[index].actual.tokens.size() < visit.arrives_at) {
        continue;
      }
      // Those that come together are one request's choices, which give way to later requests.
      visit.id = engine_.submit(visit.request, std::bind_front(&Traffic::receive, this, next),
                                /*sibling=*/1000 + index);
    }
  }

  void receive(int index, RequestOutput output) {
    Visit& visit = visits_[index];
    if (visit.is_over) return;
    join(visit.actual, std::move(output));
    visit.is_over =
        visit.actual.finish != FinishReason::none || visit.actual.tokens.size() >= visit.cancels_at;
    if (visit.is_over) engine_.cancel(visit.id);
    admit_after(index);
    if (visit.is_over && std::ranges::all_of(visits_, &Visit::is_over)) done_.set_value();
  }

  Engine& engine_;
  std::vector<Visit>& visits_;
  std::promise<void> done_;
};

class TwoInFlight : public ::testing::TestWithParam<Setting> {
 protected:
  static constexpr int kMaxLen = 256;
  static constexpr int kMaxTokens = 110;

  EngineOptions options() const {
    EngineOptions options = options_for(folder_);
    options.activation_bits = 16;
    options.kv_format = kBf16Kv;
    options.max_model_len = kMaxLen;
    options.speculation.method = Speculation::none;
    options.prefix_caching = false;
    return options;
  }

  int below(size_t limit) { return static_cast<int>(random_() % limit); }
  bool one_in(int count) { return below(count) == 0; }
  Token token(std::string_view text) const { return text_.tokenizer.encode(text, false).at(0); }

  void choose_sampling(Request& request) {
    SamplingParams& params = request.params;
    params.temperature = one_in(2) ? 0 : 0.8F;
    params.seed = random_();
    params.ignore_eos = one_in(2);
    if (one_in(4)) params.top_k = 5;
    if (one_in(4)) params.top_p = 0.9F;
    if (one_in(4)) params.frequency_penalty = 0.4F;
    if (one_in(4)) params.presence_penalty = one_in(2) ? 1 : -1;
    if (one_in(4)) params.repetition_penalty = 1.3F;
    if (one_in(3)) params.min_tokens = below(*params.max_tokens + 1);
    if (one_in(6)) params.prompt_logprobs = 1;
    // These make a model with random weights repeat itself, and any model end.
    if (one_in(2)) params.logit_bias = {{token("a"), 9}, {token("e"), 9.5F}};
    if (one_in(3)) params.logit_bias[alone_.info().generation_defaults.end_tokens.at(0)] = 8;
    if (one_in(4)) request.grammar = grammar_;
    if (one_in(4)) request.thinking = {token("<"), token(">"), true, below(20)};
  }

  // A new prompt, one that shares a prefix with an earlier one, or the next turn of that.
  void add_visit(std::vector<Visit>& visits) {
    Visit visit{greedy({}, one_in(12) ? below(2) : 2 + below(kMaxTokens - 1))};
    std::vector<Token>& prompt = visit.request.prompt;
    if (visits.size() > 6) {
      const Visit& earlier = visits[visit.follows = below(visits.size())];
      visit.arrives_at = one_in(2) ? below(20) : kMaxLen;
      if (!one_in(3)) prompt = earlier.request.prompt;
      if (visit.arrives_at == kMaxLen) {
        prompt.insert(prompt.end(), earlier.expected.tokens.begin(), earlier.expected.tokens.end());
      }
    }
    const auto first = passage_.begin() + below(30);
    prompt.insert(prompt.end(), first, first + 1 + below(prompt.empty() ? 90 : 9));
    prompt.resize(std::min<size_t>(prompt.size(), kMaxLen - kMaxTokens));
    choose_sampling(visit.request);

    visit.expected = run(alone_, visit.request);
    const auto& [tokens, text] = std::tie(visit.expected.tokens, visit.expected.text);
    if (text.size() > 3 && one_in(2)) {
      const std::string stop = text.substr(below(text.size() - 3), 3);
      if (one_in(2) && to_valid_utf8(stop) == stop) {
        visit.request.params.stop = {stop};
      } else {
        visit.request.params.stop_token_ids = {tokens[below(tokens.size())]};
      }
      visit.expected = run(alone_, visit.request);
    }
    if (one_in(6)) visit.cancels_at = 1 + below(20);
    visits.push_back(std::move(visit));
  }

  // Counts what the steps hold.
  void watch(const OpArgs& args) {
    const auto* accept = std::get_if<AcceptArgs>(&args);
    if (accept == nullptr) return;
    std::set<int> kinds;
    const std::set<int> ended_prompts = std::exchange(ended_prompts_, {});
    for (const StepSpan& span : std::span(accept->spans, accept->num_spans)) {
      kinds.insert(span.num_drafts > 0 ? 2 : span.query_len > 1 ? 1 : 0);
      const bool ahead = span.context_len == kOnDevice;
      if (ahead && ended_prompts.contains(span.slot)) ++seen_["ahead of a first token"];
      if (span.query_len > 1 && span.num_drafts == 0 &&
          prompt_lengths_.contains(span.context_len + span.query_len))
        ended_prompts_.insert(span.slot);
      const bool penalized = accept->slots.settings[span.slot].sampling.penalties.slot >= 0;
      for (const auto& [what, holds] :
           {std::pair{"", true}, {", masked", span.first_mask >= 0}, {", penalized", penalized}}) {
        if (holds && ahead) ++seen_[std::string("ahead") + what];
        if (holds && span.num_drafts > 0) ++seen_[std::string("drafts") + what];
        if (holds && ahead && span.num_drafts > 0) ++seen_[std::string("drafts ahead") + what];
      }
    }
    if (kinds.size() == 3) ++seen_["a chunk, a decode and drafts"];
  }

  void run_workload(int seed) {
    random_.seed(seed);
    std::vector<Visit> visits;
    while (visits.size() < 16) add_visit(visits);
    prompt_lengths_.clear();
    for (const Visit& visit : visits) prompt_lengths_.insert(visit.request.prompt.size());

    EngineOptions crowded = options();
    crowded.prefix_caching = seed % 4 != 3;
    crowded.max_num_seqs = 3 + below(3);
    crowded.max_num_batched_tokens = 16 + below(40);
    crowded.speculation = {
        .method = GetParam().method, .drafts = 1 + below(7), .shortest_match = 1};
    size_t layers = GetParam().method == Speculation::mtp ? 2 : 1;
    if (GetParam().block_drafter != nullptr) {
      crowded.speculation =
          block_drafting(GetParam().block_drafter, seed % 2 == 0 ? kMaxDrafts : 1 + below(7));
      layers = GetParam().block_drafter == std::string("dflash") ? 9 : 3;
    }
    crowded.kv_cache_bytes =
        (seed % 2 == 0 ? 4 : 30) * layers * kKvBlockTokens * alone_.info().work.kv_bytes_per_token;
    auto backend = std::make_unique<WrappedBackend>(/*has_graphs=*/seed % 3 != 2);
    WrappedBackend& watched = *backend;
    watched.defers = true;
    Engine engine(crowded, std::move(backend));
    if (seed % 5 != 4) engine.fix_drafts(FixedDrafts{.whole_vocabulary = seed != 1});
    watched.intercept = [this](std::string_view, const OpArgs& args, const auto& launch) {
      watch(args);
      change_drafts(args, launch, [&](Token draft) { return one_in(12) ? below(200) : draft; });
    };
    const Traffic traffic(engine, visits);

    for (auto& [request, expected, follows, arrives_at, cancels_at, id, actual, is_over] : visits) {
      SCOPED_TRACE(id);
      if (actual.finish == FinishReason::none) {
        ++seen_["cancelled"];
        expected.tokens.resize(actual.tokens.size());
        expected.logprobs.resize(actual.tokens.size());
        expected.finish = FinishReason::none;
        expected.error.clear();
      } else {
        EXPECT_EQ(actual.text, expected.text);
        EXPECT_EQ(actual.reasoning_tokens, expected.reasoning_tokens);
      }
      // Stop tokens under min_tokens may ban all that a mask allows.
      EXPECT_EQ(std::exchange(actual.error, ""), expected.error);
      expect_identical(actual, expected);
      if (actual.finish == FinishReason::stop) ++seen_[actual.stop_string ? "stop string" : "stop"];
      if (actual.cached_tokens > 0) ++seen_["prefix hit"];
    }
    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.used_pages + stats.used_state_slots, 0);
    seen_["preempted"] += stats.preemptions;
    seen_["accepted"] += stats.drafts.accepted;
  }

  const std::filesystem::path folder_ = fixture(GetParam().model);
  FixtureText text_{folder_};
  const std::vector<Token> passage_ = fixture_tokens("mtp/dense");
  Engine alone_{options()};
  const std::shared_ptr<const Grammar> grammar_ =
      text_.compile(alone_, {GrammarSpec::Kind::regex, "([a-z ,]{5,30}\\.){1,3}"});
  std::mt19937_64 random_;
  std::map<std::string, int64_t> seen_;
  std::set<size_t> prompt_lengths_;
  std::set<int> ended_prompts_;  // the slots of those in the last step
};

INSTANTIATE_TEST_SUITE_P(
    With, TwoInFlight,
    ::testing::Values(Setting{"hybrid", "mtp/dense", Speculation::none},
                      Setting{"hybrid_mtp", "mtp/dense", Speculation::mtp},
                      Setting{"experts_mtp", "mtp/moe", Speculation::mtp},
                      Setting{"hybrid_ngram", "mtp/dense", Speculation::ngram},
                      Setting{"hybrid_dflash", "mtp/dense", Speculation::dflash, "dflash"},
                      Setting{"hybrid_dflash2", "mtp/dense", Speculation::dflash, "dflash2"},
                      Setting{"hybrid_dspark", "mtp/dense", Speculation::dflash, "dspark"},
                      Setting{"llama", "llama-nvfp4", Speculation::none},
                      Setting{"llama_ngram", "llama-nvfp4", Speculation::ngram}),
    [](const auto& setting) { return setting.param.name; });

TEST_P(TwoInFlight, RequestsGetWhatTheyGetAlone) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    run_workload(seed);
  }
  std::vector<std::string> wanted = {"cancelled", "stop", "stop string", "prefix hit", "preempted"};
  const Speculation method = GetParam().method;
  if (method != Speculation::none)
    wanted.insert(wanted.end(), {"accepted", "a chunk, a decode and drafts"});
  const std::string spans = method == Speculation::none    ? "ahead"
                            : method != Speculation::ngram ? "drafts ahead"
                                                           : "drafts";
  wanted.insert(wanted.end(), {spans, spans + ", masked", spans + ", penalized"});
  if (method != Speculation::ngram) wanted.emplace_back("ahead of a first token");
  for (const std::string& what : wanted) EXPECT_GE(seen_[what], 5) << what;
}

}  // namespace
}  // namespace nybble::testing
