#include "engine/engine.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/log.h"
#include "engine/startup/loaded_model.h"
#include "engine/validation.h"

namespace nybble {

class Engine::Impl {
 public:
  Impl(const EngineOptions& options, std::unique_ptr<Backend> backend)
      : model_(load_model(options, std::move(backend))),
        scheduler_(model_.cache_layout, model_.limits, options.prefix_caching),
        speculator_(model_.speculation
                        ? std::make_unique<Speculator>(*model_.speculation, scheduler_)
                        : nullptr),
        thread_([this] { serve(); }) {}

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  const LoadedModel& model() const { return model_; }
  int unfinished() const { return unfinished_; }

  bool healthy() const {
    const std::lock_guard lock(mutex_);
    return failure_.empty();
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(submitted_.size());
    if (stats_.running > 0) stats.stalled_seconds = seconds_since(stats_time_);
    return stats;
  }

  RequestId submit(Request request, OutputHandler on_update, std::optional<RequestId> sibling) {
    const RequestId id = next_id_++;
    auto job = std::make_shared<Job>(Job{RequestState(id, std::move(request), model_.context),
                                         std::move(on_update), sibling.value_or(id)});
    {
      const std::lock_guard lock(mutex_);
      if (!failure_.empty()) throw Error(failure_);
      submitted_.push_back(std::move(job));
      ++unfinished_;
    }
    wake_.notify_one();
    return id;
  }

  // Needs no wake-up: the engine thread is awake as long as it has a request.
  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (unfinished_ > 0) cancelled_.push_back(id);
  }

 private:
  using Clock = std::chrono::steady_clock;

  static double seconds_since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  struct Job {
    RequestState generation;
    OutputHandler on_update;
    RequestId group;
    Clock::time_point submitted = Clock::now();
    std::optional<double> queue_seconds;  // set by its first step, and sent with its first update
  };

  void serve() {
    std::string reason = "the engine is shutting down";
    try {
      model_.backend->bind_thread();
      while (take_mail()) step();
    } catch (const std::exception& error) {
      reason = format_text("the engine has failed: {}", error.what());
      log_line(LogLevel::error, reason);
    }
    end_all(reason);
    // The thread that drives the device also frees it.
    model_.executor.reset();
    model_.resident.reset();
    model_.backend.reset();
  }

  // Waits until there is work. Returns false when it is time to stop.
  bool take_mail() {
    if (jobs_.empty()) {
      publish_stats();
      deliver();
    }
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return stopping_ || !jobs_.empty() || !submitted_.empty(); });
    if (stopping_) return false;
    read_mail(std::move(lock));
    return true;
  }

  void read_mail(std::unique_lock<std::mutex> lock) {
    for (std::shared_ptr<Job>& job : submitted_) {
      Sequence& sequence = job->generation.sequence();
      scheduler_.add(sequence, job->group);
      jobs_.emplace(sequence.id, std::move(job));
    }
    submitted_.clear();
    const std::vector<RequestId> cancelled = std::exchange(cancelled_, {});
    lock.unlock();  // Destroying a handler may call the engine.
    for (const RequestId id : cancelled) {
      if (jobs_.contains(id)) retire(id);
    }
  }

  void step() {
    const std::span<const ScheduledSpan> chunks =
        scheduler_.schedule([&](std::span<ScheduledSpan> decodes, bool /*has_prompts*/) {
          for (ScheduledSpan& span : decodes) span.lookahead = 2 * model_.info.max_drafts;
        });
    publish_stats();
    if (chunks.empty()) return;
    const std::vector<CacheCopy> copies = scheduler_.take_copies();
    gather_inputs(chunks, std::ranges::count(copies, CacheCopy::Of::state, &CacheCopy::kind) > 0);
    // A replay returns at once, so the last step's updates can go out while the device works.
    Executor& executor = *model_.executor;
    if (!executor.has_graph_for(inputs_)) deliver();
    if (speculator_) executor.settle(speculator_->take_unsettled());
    executor.copy(copies);
    executor.launch(inputs_);
    deliver();

    const size_t words = mask_words(model_.context.vocab);
    masks_.resize(inputs_.masks() * words);
    for (RequestState* generation : stepping_) generation->fill_mask(masks_, words);
    auto [samples, accept_results] = executor.finish(masks_);
    unsigned computed = 0;
    for (int index = 0; index < std::ssize(chunks); ++index) {
      RequestState& generation = *stepping_[index];
      const int accepted = accept_results.empty() ? 0 : accept_results[index].accepted;
      computed += chunks[index].num_tokens + accepted;
      std::optional<RequestOutput> update =
          generation.accept(chunks[index].num_tokens, accepted, samples);
      generation.sequence().scheduled = generation.sequence().computed;
      if (!update) continue;
      if (speculator_) speculator_->record(index, generation, *update, accept_results);
      post(generation.sequence().id, std::move(*update));
    }
    steps_.tokens += computed;
    ++steps_.up_to_power[std::bit_width(computed - 1)];
  }

  void gather_inputs(std::span<const ScheduledSpan> chunks, bool copies_state) {
    inputs_.clear();
    stepping_.clear();
    for (const ScheduledSpan& chunk : chunks) {
      Job& job = *jobs_.at(chunk.sequence->id);
      if (!job.queue_seconds) job.queue_seconds = seconds_since(job.submitted);
      stepping_.push_back(&job.generation);
    }
    if (speculator_ && speculator_->add_step(stepping_, copies_state, inputs_)) return;
    for (size_t index = 0; index < chunks.size(); ++index)
      stepping_[index]->add_to(inputs_, chunks[index].num_tokens);
  }

  void publish_stats() {
    const Limits& limits = model_.limits;
    const int slots = limits.max_num_seqs + limits.snapshots();
    const std::lock_guard lock(mutex_);
    stats_ = {.running = scheduler_.running(),
              .waiting = scheduler_.waiting(),
              .pages = limits.kv_blocks,
              .used_pages = limits.kv_blocks - scheduler_.free_blocks(),
              .state_slots = slots,
              .used_state_slots = slots - scheduler_.free_slots(),
              .preemptions = scheduler_.preemptions(),
              .drafts = speculator_ ? speculator_->counts() : DraftCounts{},
              .steps = steps_};
    stats_time_ = Clock::now();
  }

  void post(RequestId id, RequestOutput update) {
    const bool last = update.finish != FinishReason::none;
    const std::shared_ptr<Job>& job = jobs_.at(id);
    update.queue_seconds = std::exchange(job->queue_seconds, 0.0).value_or(0);
    outbox_.emplace_back(job, std::move(update));
    if (last) retire(id);
  }

  void retire(RequestId id) {
    scheduler_.remove(jobs_.at(id)->generation.sequence());
    jobs_.erase(id);
    --unfinished_;
  }

  // No lock is held, so a handler may call the engine.
  void deliver() noexcept {
    for (auto& [job, update] : outbox_) job->on_update(std::move(update));
    outbox_.clear();
  }

  void end_all(const std::string& reason) {
    std::unique_lock lock(mutex_);
    failure_ = reason;
    read_mail(std::move(lock));
    while (!jobs_.empty()) {
      post(jobs_.begin()->first, {.finish = FinishReason::error, .error = reason});
    }
    deliver();
  }

  LoadedModel model_;
  std::atomic<RequestId> next_id_ = 1;
  std::atomic<int> unfinished_ = 0;

  mutable std::mutex mutex_;  // guards this block
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Job>> submitted_;
  std::vector<RequestId> cancelled_;
  std::string failure_;
  bool stopping_ = false;
  EngineStats stats_;
  Clock::time_point stats_time_;

  // The engine thread's.
  Scheduler scheduler_;
  std::unique_ptr<Speculator> speculator_;  // null without speculation
  std::unordered_map<RequestId, std::shared_ptr<Job>> jobs_;
  std::vector<std::pair<std::shared_ptr<Job>, RequestOutput>> outbox_;
  std::vector<RequestState*> stepping_;  // one for each chunk of the step
  StepInputs inputs_;
  std::vector<uint32_t> masks_;
  StepSizes steps_;

  std::thread thread_;
};

Engine::Engine(const EngineOptions& options) : Engine(options, nullptr) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Backend> backend)
    : impl_(std::make_unique<Impl>(options, std::move(backend))) {}

Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->model().info; }
const Tokenizer* Engine::tokenizer() const { return impl_->model().tokenizer.get(); }

void Engine::validate(const Request& request) const {
  validate_request(request, info().model.vocab, info().max_model_len);
}

RequestId Engine::submit(Request request, OutputHandler on_update,
                         std::optional<RequestId> sibling) {
  validate(request);
  return impl_->submit(std::move(request), std::move(on_update), sibling);
}

void Engine::cancel(RequestId id) { impl_->cancel(id); }
int Engine::unfinished_requests() const { return impl_->unfinished(); }
EngineStats Engine::stats() const { return impl_->stats(); }
bool Engine::healthy() const { return impl_->healthy(); }

}  // namespace nybble
