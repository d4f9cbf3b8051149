// Times one kernel over runs of launches in a row, in a graph where the device has them.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "device/backend.h"

namespace nybble {

class Stopwatch {
 public:
  // Warms the kernel up, and prepares a run of about `run_seconds`. Its launches take the arguments
  // in turn, each at most once. `launcher` and `turns` must outlive this.
  Stopwatch(Backend& backend, const Launcher& launcher, std::span<const OpArgs> turns,
            Workspace workspace, double run_seconds);

  // Times one more run. Returns false when there are enough: five, or one that was very long.
  bool lap();
  // Of one launch, in the median run.
  double microseconds() const;

 private:
  void launch_all() const;
  double time_run() const;

  Backend& backend_;
  const Launcher& launcher_;
  std::span<const OpArgs> turns_;
  Workspace workspace_;
  std::unique_ptr<CapturedGraph> graph_;
  std::vector<double> laps_;  // seconds, ascending
};

}  // namespace nybble
