#include "engine/engine.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/elapsed.h"
#include "base/log.h"
#include "engine/sleeper.h"
#include "engine/step_loop.h"
#include "engine/validation.h"

namespace nybble {

// The engine's thread, and what other threads leave for it.
class Engine::Impl {
 public:
  Impl(const EngineOptions& options, Backends backends)
      : model_(load_model(options, std::move(backends))),
        loop_(model_, options.prefix_caching, [this](const EngineStats& stats) { publish(stats); }),
        sleeper_(model_, loop_, options.sleep),
        thread_([this] { serve(); }) {}

  ~Impl() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  const EngineInfo& info() const { return model_.info; }

  std::string failure() const {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  EngineStats stats() const {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.waiting += static_cast<int>(submitted_.size());
    stats.sleep_level = sleeper_.level();
    if (stats.running > 0 && !stats.sleep_level) {
      stats.stalled_seconds = seconds_since(stats_time_);
    }
    return stats;
  }

  RequestId submit(Request request, OutputHandler on_output, std::optional<RequestId> sibling) {
    const RequestId id = next_id_++;
    auto job = std::make_shared<Job>(Job{RequestState(id, std::move(request), model_.context),
                                         std::move(on_output), sibling.value_or(id)});
    {
      const std::lock_guard lock(mutex_);
      if (!failure_.empty()) throw Error(failure_);
      submitted_.push_back(std::move(job));
    }
    wake_.notify_one();
    return id;
  }

  void cancel(RequestId id) {
    const std::lock_guard lock(mutex_);
    if (stats_.running + stats_.waiting == 0 && submitted_.empty()) return;
    cancelled_.push_back(id);
    wake_.notify_one();
  }

  void give(Sleeper::Order order) {
    if (model_.blueprint == nullptr) {
      fail(
          "sleep mode is off; start with --enable-sleep-mode, or enable_sleep_mode=True in Python");
    }
    std::unique_lock lock(mutex_);
    if (const std::string failure = failure_; !failure.empty()) {
      lock.unlock();
      return order.on_done({.error = failure});
    }
    orders_.push_back(std::move(order));
    wake_.notify_one();
  }

  bool is_away() const { return sleeper_.is_away(); }

  void fix_drafts(std::optional<FixedDrafts> fixed) {
    const std::lock_guard lock(mutex_);
    fixed_drafts_ = fixed;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void serve() {
    std::string reason = "the engine is shutting down";
    try {
      model_.backends.front()->bind_thread();
      while (wait_for_work()) sleeper_.advance();
      loop_.stop_restoring();
    } catch (const std::exception& error) {
      reason = format_text("the engine has failed: {}", error.what());
      log_line(LogLevel::error, reason);
      loop_.close();  // Nothing is saved from a device that has failed.
    }
    std::unique_lock lock(mutex_);
    failure_ = reason;
    read_mail(std::move(lock));
    loop_.fail_all(reason);
    sleeper_.fail_orders(reason);
    save_prefixes();
    // The thread that drives the device also frees it.
    loop_.close();
    free_device(model_);
    model_.backends.clear();
  }

  void save_prefixes() {
    try {
      loop_.save_prefixes();
    } catch (const std::exception& error) {
      log_warning("the prefix cache was not saved: {}", error.what());
    }
  }

  // Returns false when it is time to stop.
  bool wait_for_work() {
    if (!loop_.has_work()) loop_.deliver();
    std::unique_lock lock(mutex_);
    const auto has_mail = [&] {
      return stopping_ || !submitted_.empty() || !cancelled_.empty() || !orders_.empty();
    };
    if (sleeper_.has_work()) {
      if (const auto pause = loop_.take_pause()) wake_.wait_for(lock, *pause, has_mail);
    } else if (const auto bedtime = sleeper_.bedtime()) {
      wake_.wait_until(lock, *bedtime, has_mail);
    } else {
      wake_.wait(lock, has_mail);
    }
    if (stopping_) return false;
    read_mail(std::move(lock));
    return true;
  }

  void read_mail(std::unique_lock<std::mutex> lock) {
    stats_.waiting += static_cast<int>(submitted_.size());
    for (std::shared_ptr<Job>& job : std::exchange(submitted_, {})) sleeper_.add(std::move(job));
    for (Sleeper::Order& order : std::exchange(orders_, {})) sleeper_.add(std::move(order));
    loop_.fix_drafts(fixed_drafts_);
    const std::vector<RequestId> cancelled = std::exchange(cancelled_, {});
    lock.unlock();  // Destroying a handler may call the engine.
    for (const RequestId id : cancelled) loop_.remove(id);
  }

  void publish(const EngineStats& stats) {
    const std::lock_guard lock(mutex_);
    stats_ = stats;
    stats_time_ = Clock::now();
  }

  LoadedModel model_;
  std::atomic<RequestId> next_id_ = 1;

  mutable std::mutex mutex_;  // guards this block
  std::condition_variable wake_;
  std::vector<std::shared_ptr<Job>> submitted_;
  std::vector<RequestId> cancelled_;
  std::vector<Sleeper::Order> orders_;
  std::optional<FixedDrafts> fixed_drafts_;
  std::string failure_;
  bool stopping_ = false;
  EngineStats stats_;
  Clock::time_point stats_time_;

  StepLoop loop_;  // the engine thread's, like the next
  Sleeper sleeper_;
  std::thread thread_;
};

Engine::Engine(const EngineOptions& options) : Engine(options, Backends()) {}

Engine::Engine(const EngineOptions& options, std::unique_ptr<Backend> backend) {
  Backends backends;
  if (backend != nullptr) backends.push_back(std::move(backend));
  impl_ = std::make_unique<Impl>(options, std::move(backends));
}

Engine::Engine(const EngineOptions& options, Backends backends)
    : impl_(std::make_unique<Impl>(options, std::move(backends))) {}

Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->info(); }

void Engine::validate(const Request& request) const {
  validate_request(request, info().model.vocab, info().max_model_len);
  validate_images(request, info().model.images);
}

RequestId Engine::submit(Request request, OutputHandler on_output,
                         std::optional<RequestId> sibling) {
  validate(request);
  return impl_->submit(std::move(request), std::move(on_output), sibling);
}

void Engine::cancel(RequestId id) { impl_->cancel(id); }
void Engine::fix_drafts(std::optional<FixedDrafts> fixed) { impl_->fix_drafts(fixed); }

void Engine::sleep(const SleepOrder& order, OrderHandler on_done) {
  impl_->give({order, std::move(on_done)});
}

void Engine::wake_up(const WakeOrder& order, OrderHandler on_done) {
  impl_->give({order, std::move(on_done)});
}

bool Engine::is_away() const { return impl_->is_away(); }

int Engine::unfinished_requests() const {
  const EngineStats now = stats();
  return now.running + now.waiting;
}

EngineStats Engine::stats() const { return impl_->stats(); }
bool Engine::healthy() const { return failure().empty(); }
std::string Engine::failure() const { return impl_->failure(); }

}  // namespace nybble
