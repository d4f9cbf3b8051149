// When the host should submit the next step, so that the device does not wait for it.
#pragma once

#include <chrono>

namespace nybble {

class StepTimer {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Planning a step and launching its graph take a slow host about half of this.
  static constexpr std::chrono::microseconds kLead{1000};

  // The next step begins on the device as this one ends.
  void step_ended(Time now) {
    before_last_ = last_;
    last_ = now;
  }
  // As if the step that runs took as long as the one before it.
  Time due() const { return last_ + (last_ - before_last_) - kLead; }

 private:
  Time last_;
  Time before_last_;
};

}  // namespace nybble
