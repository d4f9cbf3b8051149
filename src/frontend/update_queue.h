// Brings the engine's updates to a command's own thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>

#include "engine/engine.h"

namespace nybble {

using Clock = std::chrono::steady_clock;

inline double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

class UpdateQueue {
 public:
  struct Arrival {
    size_t sequence;
    Clock::time_point time;  // taken on the engine thread
    RequestOutput update;
  };

  UpdateQueue();

  // Marks its updates with `sequence`. It may outlive the queue.
  OutputHandler handler(size_t sequence = 0);
  // Waits a tenth of a second at most. An update with an error is thrown as an Error.
  std::optional<Arrival> next();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace nybble
