// nybble bench
#include <algorithm>
#include <future>
#include <random>

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/command.h"
#include "cli/draft_bench.h"
#include "cli/link_bench.h"
#include "cli/model_needs.h"
#include "cli/output.h"
#include "cli/prompt_bench.h"
#include "cli/speed.h"
#include "engine/ranks/rank_devices.h"
#include "frontend/output_queue.h"
#include "options/engine_flags.h"
#include "options/flags.h"

namespace nybble::cli {
namespace {

constexpr int kPrefillRuns = 3;

struct Workload {
  int prompt_tokens;
  std::vector<int> sequences;
  int context;
  int decode_windows;
};

Workload default_workload(DeviceKind kind) {
  if (kind == DeviceKind::cpu) return {512, {1}, 128, 5};
  return {8192, {1, 32}, 1024, 11};
}

struct Speed {
  double tokens_per_second;
  double limit;

  double percent() const { return 100 * tokens_per_second / limit; }
};

// Times requests of random tokens, through the same engine that serves.
class Stopwatch {
 public:
  Stopwatch(Engine& engine, const DeviceLimits& limits, int decode_windows, uint64_t seed)
      : engine_(engine),
        info_(engine.info()),
        limits_(limits),
        decode_windows_(decode_windows),
        random_(seed) {}

  Speed prefill(int prompt_tokens) {
    generate(1, prompt_tokens, 1);
    std::vector<double> seconds(kPrefillRuns);
    for (double& taken : seconds) taken = generate(1, prompt_tokens, 1).back().seconds;
    return {prompt_tokens / median(seconds),
            prefill_limit(info_.work, limits_, prompt_tokens, info_.max_num_batched_tokens)};
  }

  Speed decode(int sequences, int context) {
    const auto events = generate(sequences, context, output_tokens(sequences, context));
    const auto steady = steady_decode(events, sequences);
    if (!steady) {
      fail(
          "{} sequences of {} tokens never decoded together, in a cache of {} tokens; lower "
          "--sequences or --context",
          sequences, context, info_.kv_cache_tokens);
    }
    return {steady->tokens_per_second,
            decode_limit(info_.work, limits_, sequences, context + steady->generated)};
  }

  // Enough for the warm-up and the timed windows, after the steps in which the first sequences
  // decode while the last still prefill.
  int output_tokens(int sequences, int context) const {
    const int64_t step = std::max(
        std::min(info_.max_num_batched_tokens, info_.time_budget.step_tokens(sequences, context)) -
            sequences,
        1);
    const int64_t head_start = int64_t{sequences - 1} * context / step + 2;
    return std::min<int64_t>(head_start + (1 + decode_windows_) * kStepsPerWindow + 1, kLargestInt);
  }

 private:
  // Times count from the first submission.
  std::vector<TokenEvent> generate(int sequences, int prompt_tokens, int output_tokens) {
    std::vector<Request> requests(sequences);
    for (Request& request : requests) {
      request.prompt.resize(prompt_tokens);
      for (Token& token : request.prompt) token = static_cast<Token>(random_() % info_.model.vocab);
      request.params = {.temperature = 0, .max_tokens = output_tokens, .ignore_eos = true};
    }
    OutputQueue queue;
    const auto start = Clock::now();
    submit_together(std::move(requests), queue);
    std::vector<TokenEvent> events;
    for (int finished = 0; finished < sequences;) {
      const auto arrival = queue.next();
      if (!arrival) continue;
      events.push_back({arrival->sequence, seconds_between(start, arrival->time),
                        arrival->output.tokens.size()});
      if (arrival->output.finish != FinishReason::none) ++finished;
    }
    return events;
  }

  // The first output holds the engine's thread until all are queued. Otherwise a small model could
  // finish one request while this thread waits for a core to submit the next.
  void submit_together(std::vector<Request> requests, OutputQueue& queue) {
    std::promise<void> all_queued;  // An exception breaks it, which also ends the wait.
    const std::shared_future<void> gate = all_queued.get_future().share();
    for (size_t index = 0; index < requests.size(); ++index) {
      engine_.submit(std::move(requests[index]),
                     [gate, deliver = queue.handler(index)](RequestOutput output) {
                       gate.wait();
                       deliver(std::move(output));
                     });
    }
    all_queued.set_value();
  }

  Engine& engine_;
  const EngineInfo& info_;
  DeviceLimits limits_;
  int decode_windows_;
  std::mt19937_64 random_;
};

// Prints a table line by line, or one JSON object at the end.
class Report {
 public:
  Report(bool json, const std::string& model, const EngineInfo& info, const DeviceLimits& limits,
         double ready_seconds)
      : as_json_(json),
        json_{{"version", version()},
              {"model", model},
              {"device", info.device.name},
              {"architecture", info.device.architecture},
              {"ranks", info.ranks},
              {"processors", info.device.num_sms},
              {"limits",
               {{"read_bytes_per_second", limits.read_bytes_per_second},
                {"bf16_flops", limits.bf16_flops},
                {"fp8_flops", limits.fp8_flops},
                {"fp4_flops", limits.fp4_flops}}},
              {"resident_weight_bytes", info.resident_weight_bytes},
              {"stored_weight_bytes", info.stored_weight_bytes},
              {"ready_seconds", ready_seconds}} {
    if (as_json_) return;
    const auto resident = static_cast<double>(info.resident_weight_bytes);
    const auto stored = static_cast<double>(info.stored_weight_bytes);
    print_line("Model    {}", model);
    print_line("Device   {}", describe_device(info.device));
    if (info.ranks > 1) print_line("Ranks    {}; the weights and the limits are one's", info.ranks);
    print_line(
        "Limits   {:.1f} GB/s read, {:.4g} TFLOP/s{}{}", limits.read_bytes_per_second / 1e9,
        limits.bf16_flops / 1e12,
        limits.fp8_flops > 0 ? format_text(" in BF16, {:.4g} in FP8", limits.fp8_flops / 1e12) : "",
        limits.fp4_flops > 0 ? format_text(", {:.4g} in FP4", limits.fp4_flops / 1e12) : "");
    print_line("Weights  {} resident, {} stored ({:+.1f}%)", describe_bytes(resident),
               describe_bytes(stored), 100 * (resident / stored - 1));
    print_line("Ready    {:.2f} s\n", ready_seconds);
    print_line("{:<36} {:>10} {:>10} {:>9}", "", "tokens/s", "limit", "of limit");
  }

  void add(const char* kind, Json row, const std::string& label, const Speed& speed) {
    row.add("tokens_per_second", speed.tokens_per_second);
    row.add("limit_tokens_per_second", speed.limit);
    row.add("percent_of_limit", speed.percent());
    json_.append(kind, std::move(row));
    if (as_json_) return;
    print_line("{:<8} {:<27} {:>10.1f} {:>10.1f} {:>8.1f}%", kind, label, speed.tokens_per_second,
               speed.limit, speed.percent());
  }

  void begin_speculation(const EngineInfo& info, double ready_seconds) {
    speculation_ = {{"method", speculation_name(info.speculation)},
                    {"most_drafts", info.max_drafts},
                    {"ready_seconds", ready_seconds}};
    if (as_json_) return;
    print_line(
        "\nThe speeds above are without speculation. With up to {} drafts from {} (ready in {:.2f} "
        "s):\n",
        info.max_drafts, speculation_name(info.speculation), ready_seconds);
    print_line("{:<36} {:>10} {:>10} {:>9} {:>10} {:>12} {:>12}", "", "tokens/s", "of plain",
               "step, ms", "of plain", "tokens/step", "accepted");
  }

  void add_speculative(const std::string& depth, const DecodeLoad& load, const DecodeRun& run,
                       const DecodeRun& plain) {
    const double speed_ratio = run.tokens_per_second / plain.tokens_per_second;
    const double step_ratio = run.step_seconds / plain.step_seconds;
    speculation_.append("decode", {{"depth", depth},
                                   {"sequences", load.sequences},
                                   {"context", load.context},
                                   {"tokens_per_second", run.tokens_per_second},
                                   {"speed_over_plain", speed_ratio},
                                   {"step_seconds", run.step_seconds},
                                   {"step_over_plain", step_ratio},
                                   {"tokens_per_step", run.tokens_per_step},
                                   {"draft_tokens", run.drafted},
                                   {"accepted_tokens", run.accepted}});
    if (as_json_) return;
    print_line("{:<36} {:>10.1f} {:>10.3f} {:>9.2f} {:>10.3f} {:>12.2f} {:>12}",
               format_text("{} x {}, {}", load.sequences, load.context, depth),
               run.tokens_per_second, speed_ratio, run.step_seconds * 1e3, step_ratio,
               run.tokens_per_step, format_text("{}/{}", run.accepted, run.drafted));
  }

  void add_answers(size_t prompts, int max_drafts, const AnswerTimes& times,
                   const AnswerTimes& plain) {
    const auto speed = [](const AnswerTimes& each) {
      return static_cast<double>(each.tokens) / each.seconds;
    };
    const double tokens_per_step =
        static_cast<double>(times.tokens) / static_cast<double>(times.steps);
    const DraftCounts& drafts = times.drafts;
    const std::vector<int64_t> accepted_at(drafts.accepted_at.begin(),
                                           drafts.accepted_at.begin() + max_drafts);
    speculation_.add("prompts", {{"count", prompts},
                                 {"tokens", times.tokens},
                                 {"tokens_per_second", speed(times)},
                                 {"speed_over_plain", speed(times) / speed(plain)},
                                 {"tokens_per_step", tokens_per_step},
                                 {"draft_tokens", drafts.drafted},
                                 {"accepted_tokens", drafts.accepted},
                                 {"accepted_by_position", accepted_at}});
    if (as_json_) return;
    print_line("{:<36} {:>10.1f} {:>10.3f} {:>20} {:>12.2f} {:>12}",
               format_text("your prompts ({})", prompts), speed(times), speed(times) / speed(plain),
               "", tokens_per_step, format_text("{}/{}", drafts.accepted, drafts.drafted));
  }

  void finish() {
    if (speculation_.present()) json_.add("speculation", speculation_);
    if (as_json_) print_line("{}", json_.dump());
  }

 private:
  bool as_json_;
  Json json_;
  Json speculation_;
};

class Bench : public Command {
 public:
  Bench() : Command("bench", "Measure prefill and decode speed beside the device's limits") {}

  std::vector<Flag> flags() override {
    using Value = const std::string&;
    return engine_flags_.after({
        {"--prompt-tokens", "N,...", "Prompt lengths (default 8192 on a GPU, 512 on the CPU)",
         [this](Value value) { prompt_tokens_ = parse_counts(value); }},
        {"--sequences", "N,...", "Decoding at once (default 1,32 on a GPU, 1 on the CPU)",
         [this](Value value) { sequences_ = parse_counts(value); }},
        {"--context", "N", "Their prompts' length (default 1024 on a GPU, 128 on the CPU)",
         [this](Value value) { context_ = parse_count(value); }},
        {"--prompts", "FILE", "Time speculation on these: JSON lines with prompt or messages",
         [this](Value value) { prompts_ = read_prompts(value); }},
        {"--max-tokens", "N", "The longest answer to each of those (default 256)",
         [this](Value value) { max_tokens_ = parse_count(value); }},
        switch_flag("--one-rank", "", one_rank_),
        switch_flag("--all-reduce", "", all_reduce_),
        json_flag(json_),
    });
  }

  int run() override {
    PipelineOptions all = engine_flags_.pipeline();
    EngineOptions& options = all.engine;
    options.parallel.first_rank_alone = one_rank_;
    if (all_reduce_) {
      bench_all_reduce(options, sequences_.empty() ? std::vector{1, 4, 32, 2048} : sequences_,
                       json_);
      return 0;
    }
    if (one_rank_ && rank_count(options) == 1)
      fail("--one-rank times one rank's share of a model; give --tensor-parallel-size too");
    options.prefix_caching = false;  // Every prompt token is to be computed.
    if (!options.max_num_seqs && !sequences_.empty()) {
      options.max_num_seqs = *std::max_element(sequences_.begin(), sequences_.end());
    }
    const DeviceLimits limits = open_first_rank(options).backend->measure_limits();
    const bool speculates = would_speculate(options);
    if (!speculates && !prompts_.empty()) {
      fail(
          "--prompts measures speculation, and this model has no drafter; name one with "
          "--speculative-config");
    }
    if (speculates)
      log_info("the model is timed without speculation, and then loaded again with it");
    std::vector<PlainRun> runs;
    Report report = time_plain(all, limits, speculates ? &runs : nullptr);
    if (speculates) time_speculative(all, runs, report);
    report.finish();
    return 0;
  }

 private:
  struct PlainRun {
    DecodeLoad load;
    DecodeRun run;
  };

  static bool would_speculate(const EngineOptions& options) {
    return describe_checkpoint(options).spec.method() != Speculation::none;
  }

  // `runs`, unless it is null, gets what speculation is to be compared with.
  Report time_plain(PipelineOptions all, const DeviceLimits& limits, std::vector<PlainRun>* runs) {
    EngineOptions& options = all.engine;
    options.speculation.method = Speculation::none;
    const auto start = Clock::now();
    Pipeline pipeline(all);
    Engine& engine = pipeline.engine();
    const double ready_seconds = seconds_between(start, Clock::now());

    const Workload defaults = default_workload(engine.info().device.kind);
    Stopwatch stopwatch(engine, limits, defaults.decode_windows, options.seed);
    const int context = settle_workload(defaults, engine.info(), stopwatch);
    Report report(json_, options.model, engine.info(), limits, ready_seconds);
    // Decode goes first: a GPU's clocks stay low for a while after heavy matrix work.
    for (const int count : sequences_) {
      report.add("decode", {{"sequences", count}, {"context", context}},
                 format_text("{} x {} tokens", count, context), stopwatch.decode(count, context));
      if (runs == nullptr) continue;
      const DecodeLoad load{count, context, (1 + defaults.decode_windows) * kStepsPerWindow};
      if (const auto run = time_decoding(pipeline, load, options.seed))
        runs->push_back({load, *run});
    }
    if (!prompts_.empty())
      plain_answers_ = time_answers(pipeline, prompts_, max_tokens_, options.seed);
    for (const int tokens : prompt_tokens_) {
      report.add("prefill", {{"prompt_tokens", tokens}}, format_text("{} tokens", tokens),
                 stopwatch.prefill(tokens));
    }
    return report;
  }

  // A second engine, so that the plain figures have none of a drafter's upkeep in them.
  void time_speculative(const PipelineOptions& options, const std::vector<PlainRun>& runs,
                        Report& report) const {
    const auto start = Clock::now();
    Pipeline pipeline(options);
    const EngineInfo& info = pipeline.engine().info();
    if (info.speculation == Speculation::none) return;
    report.begin_speculation(info, seconds_between(start, Clock::now()));
    // The plain runs followed other work, and a GPU at its power limit slows within a second.
    if (!runs.empty()) {
      const DecodeLoad warm_up{1, 1, runs.front().load.steps};
      time_decoding(pipeline, warm_up, options.engine.seed);
    }
    for (const PlainRun& plain : runs) {
      if (plain.load.sequences > info.max_num_seqs || plain.load.context >= info.max_model_len)
        continue;
      const auto add = [&](const std::string& depth, std::optional<FixedDrafts> fixed) {
        const auto run = time_decoding(pipeline, plain.load, options.engine.seed, fixed);
        if (run) report.add_speculative(depth, plain.load, *run, plain.run);
      };
      add("as served", std::nullopt);
      if (info.speculation == Speculation::ngram) continue;
      add("all drafts", FixedDrafts{});
      if (&plain != runs.data() || info.speculation != Speculation::mtp) continue;
      add("all drafts, whole head", FixedDrafts{.whole_vocabulary = true});
    }
    if (prompts_.empty()) return;
    const AnswerTimes times = time_answers(pipeline, prompts_, max_tokens_, options.engine.seed);
    report.add_answers(prompts_.size(), info.max_drafts, times, plain_answers_);
  }

  // Defaults shrink to fit the engine, and what the user asked for must fit. Returns the context.
  int settle_workload(const Workload& defaults, const EngineInfo& info,
                      const Stopwatch& stopwatch) {
    if (prompt_tokens_.empty()) {
      prompt_tokens_ = {std::min(defaults.prompt_tokens, info.max_model_len - 1)};
    }
    for (const int tokens : prompt_tokens_) {
      if (tokens < info.max_model_len) continue;
      fail("--prompt-tokens {} must be below --max-model-len, which is {}", tokens,
           info.max_model_len);
    }
    if (sequences_.empty()) {
      for (const int count : defaults.sequences) {
        sequences_.push_back(std::min(count, info.max_num_seqs));
      }
      sequences_.erase(std::unique(sequences_.begin(), sequences_.end()), sequences_.end());
    }
    const int most = *std::max_element(sequences_.begin(), sequences_.end());
    if (most > info.max_num_seqs) {
      fail("--sequences {} is above --max-num-seqs, which is {}", most, info.max_num_seqs);
    }
    const int output = stopwatch.output_tokens(most, context_.value_or(defaults.context));
    const int room = info.max_model_len - output;
    const int context = context_.value_or(std::clamp(room, 1, defaults.context));
    if (context > room) {
      fail("--context {} and {} output tokens exceed --max-model-len, which is {}", context, output,
           info.max_model_len);
    }
    return context;
  }

  EngineFlags engine_flags_{0};  // A fixed seed keeps its prompts the same.
  std::vector<int> prompt_tokens_;
  std::vector<int> sequences_;
  std::optional<int> context_;
  std::vector<OwnPrompt> prompts_;
  int max_tokens_ = 256;
  AnswerTimes plain_answers_;
  bool one_rank_ = false;
  bool all_reduce_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<Bench>(); }

}  // namespace nybble::cli
