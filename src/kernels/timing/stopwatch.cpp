#include "kernels/timing/stopwatch.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/elapsed.h"

namespace nybble {
namespace {

constexpr size_t kLaps = 5;
constexpr double kVeryLongSeconds = 0.1;

}  // namespace

Stopwatch::Stopwatch(Backend& backend, const Launcher& launcher, std::span<const OpArgs> turns,
                     Workspace workspace, double run_seconds)
    : backend_(backend), launcher_(launcher), turns_(turns.first(1)), workspace_(workspace) {
  launch_all();  // A launcher may set itself up on first use, which a capture must not see.
  const double launches = std::ceil(run_seconds / time_run());
  turns_ = turns.first(static_cast<size_t>(std::min<double>(launches, turns.size())));
  graph_ = backend.capture([this] { launch_all(); });
}

bool Stopwatch::lap() {
  const double seconds = time_run();
  laps_.insert(std::lower_bound(laps_.begin(), laps_.end(), seconds), seconds);
  return laps_.size() < kLaps && laps_.front() < kVeryLongSeconds;
}

double Stopwatch::microseconds() const {
  return 1e6 * laps_.at(laps_.size() / 2) / static_cast<double>(turns_.size());
}

void Stopwatch::launch_all() const {
  for (const OpArgs& args : turns_) launcher_(args, workspace_);
}

double Stopwatch::time_run() const {
  backend_.synchronize();
  const auto start = std::chrono::steady_clock::now();
  graph_ ? graph_->replay() : launch_all();
  backend_.synchronize();
  return seconds_since(start);
}

}  // namespace nybble
