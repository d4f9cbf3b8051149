// Brings the engine's outputs to the caller's own thread.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "engine/engine.h"

namespace nybble {

class OutputQueue {
 public:
  using Clock = std::chrono::steady_clock;

  struct Arrival {
    size_t sequence;
    Clock::time_point time;  // taken on the engine thread
    RequestOutput output;
  };

  // Marks its outputs with `sequence`. It may outlive the queue.
  OutputHandler handler(size_t sequence = 0) {
    return [state = state_, sequence](RequestOutput output) {
      const std::lock_guard lock(state->mutex);
      state->arrivals.push_back({sequence, Clock::now(), std::move(output)});
      state->arrived.notify_one();
    };
  }

  // Waits a tenth of a second at most. An output with an error is thrown as an Error.
  std::optional<Arrival> next() {
    std::unique_lock lock(state_->mutex);
    const auto has_one = [this] { return !state_->arrivals.empty(); };
    if (!state_->arrived.wait_for(lock, std::chrono::milliseconds(100), has_one)) return {};
    Arrival arrival = std::move(state_->arrivals.front());
    state_->arrivals.pop_front();
    if (arrival.output.finish != FinishReason::error) return arrival;
    fail("a request failed: {}", arrival.output.error);
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<Arrival> arrivals;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace nybble
