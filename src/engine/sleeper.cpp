#include "engine/sleeper.h"

#include <algorithm>
#include <utility>

#include "base/elapsed.h"
#include "base/log.h"

namespace nybble {

std::optional<int> Sleeper::level() const {
  const int level = level_;
  return level == kAwake ? std::nullopt : std::optional(level);
}

// At level 0, requests queue.
void Sleeper::add(std::shared_ptr<Job> job) {
  if (away_) newcomers_.push_back(job->state.sequence().id);
  loop_.add(std::move(job));
}

bool Sleeper::has_work() const {
  return !orders_.empty() || !newcomers_.empty() || (level_ == kAwake && loop_.has_work());
}

std::optional<Sleeper::Clock::time_point> Sleeper::bedtime() const {
  if (!options_.idle_seconds || level_ != kAwake || loop_.has_requests()) return std::nullopt;
  const std::chrono::duration<double> idle(*options_.idle_seconds);
  return last_busy_ + std::chrono::ceil<Clock::duration>(idle);
}

void Sleeper::advance() {
  obey();
  if (!newcomers_.empty()) meet_newcomers();
  if (level_ != kAwake && !is_draining()) return loop_.deliver();
  const bool had_requests = loop_.has_requests();
  if (loop_.has_work()) loop_.advance();
  if (had_requests) last_busy_ = Clock::now();
  if (const auto time = bedtime(); time && Clock::now() >= *time) sleep({});
}

void Sleeper::fail_orders(const std::string& reason) {
  for (const Order& order : std::exchange(orders_, {})) order.on_done({.error = reason});
}

// Whether the next order waits for requests to finish.
bool Sleeper::is_draining() const {
  const auto* order = orders_.empty() ? nullptr : std::get_if<SleepOrder>(&orders_.front().what);
  return order != nullptr && order->mode == SleepOrder::Mode::wait && level_ <= 0 &&
         loop_.has_requests();
}

// An order stays in the queue until it is done, so that it is answered if the device fails.
void Sleeper::obey() {
  for (; !orders_.empty(); orders_.pop_front()) {
    if (is_draining()) {
      away_ = true;  // New requests would keep it waiting for ever.
      return;
    }
    const Order& order = orders_.front();
    std::string error;
    if (const auto* parts = std::get_if<WakeOrder>(&order.what)) {
      asked_ = {asked_.weights || parts->weights, asked_.kv_cache || parts->kv_cache};
      if (level_ <= 0 || (asked_.weights && asked_.kv_cache)) error = wake();
    } else {
      sleep(std::get<SleepOrder>(order.what));
    }
    order.on_done({error, level_ != kAwake});
  }
}

void Sleeper::meet_newcomers() {
  const std::vector<RequestId> ids = std::exchange(newcomers_, {});
  if (!away_ || std::ranges::none_of(ids, [&](RequestId id) { return loop_.has(id); })) return;
  const std::string reason =
      is_draining()           ? "the model is going to sleep; try again shortly"
      : options_.idle_seconds ? wake()
                              : "the model is asleep; POST /wake_up, or call wake_up() in Python";
  if (reason.empty()) return;
  for (const RequestId id : ids) loop_.turn_away(id, reason);
}

void Sleeper::sleep(const SleepOrder& order) {
  if (level_ > 0) return;
  const Clock::time_point start = Clock::now();
  away_ = order.level > 0;
  loop_.finish_steps();
  if (order.mode == SleepOrder::Mode::abort) {
    loop_.turn_all_away("the model was put to sleep before the answer was complete");
  }
  loop_.deliver();
  if (order.level > 0) {
    loop_.leave_device();
    model_.backend().synchronize();
    put_to_sleep(model_);
    asked_ = {.weights = false, .kv_cache = false};
    loop_.deliver();
    log_info("asleep after {:.2f} s; {} of prefixes are kept in host memory", seconds_since(start),
             size_text(loop_.tier_stats().host_bytes));
  }
  level_ = order.level;
}

std::string Sleeper::wake() {
  const Clock::time_point start = Clock::now();
  if (level_ > 0) {
    expect_same_checkpoint(model_);
    try {
      reload_model(model_);
      loop_.enter_device();
    } catch (const Error& error) {
      if (is_lost(model_)) throw;
      loop_.leave_device();
      put_to_sleep(model_);
      std::string reason = format_text("the model cannot wake: {}", error.what());
      log_warning("{}", reason);
      return reason;
    }
    log_info("awake after {:.2f} s", seconds_since(start));
  }
  last_busy_ = Clock::now();
  loop_.deliver();  // so that the pause does not count as a stalled step
  level_ = kAwake;
  away_ = false;
  return {};
}

}  // namespace nybble
