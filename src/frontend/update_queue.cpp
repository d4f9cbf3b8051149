#include "frontend/update_queue.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"

namespace nybble {

struct UpdateQueue::State {
  std::mutex mutex;
  std::condition_variable arrived;
  std::deque<Arrival> arrivals;
};

UpdateQueue::UpdateQueue() : state_(std::make_shared<State>()) {}

OutputHandler UpdateQueue::handler(size_t sequence) {
  return [state = state_, sequence](RequestOutput update) {
    const std::lock_guard lock(state->mutex);
    state->arrivals.push_back({sequence, Clock::now(), std::move(update)});
    state->arrived.notify_one();
  };
}

std::optional<UpdateQueue::Arrival> UpdateQueue::next() {
  std::unique_lock lock(state_->mutex);
  if (!state_->arrived.wait_for(lock, std::chrono::milliseconds(100),
                                [this] { return !state_->arrivals.empty(); })) {
    return std::nullopt;
  }
  Arrival arrival = std::move(state_->arrivals.front());
  state_->arrivals.pop_front();
  if (arrival.update.finish == FinishReason::error) {
    fail("a request failed: {}", arrival.update.error);
  }
  return arrival;
}

}  // namespace nybble
