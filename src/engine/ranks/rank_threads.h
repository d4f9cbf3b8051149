// A thread for each rank, and the clock by which a rank that does not answer is given up.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "device/backend.h"
#include "device/communicator.h"

namespace nybble {

class RankThreads {
 public:
  using Task = std::function<void(int rank)>;

  RankThreads(std::span<Backend* const> ranks, double timeout_seconds);
  RankThreads(const RankThreads&) = delete;
  RankThreads& operator=(const RankThreads&) = delete;
  ~RankThreads();

  // Runs it on every rank, for as long as that takes, with the caller as rank 0. For loading.
  void run_to_end(const Task& task);
  // Likewise, but it throws an Error that names a rank that fails or is late. A GPU's work has that
  // share of the timeout in all, and the CPU's ranks may lag so long behind each other. A thread
  // may never come back, so the task must own what it uses.
  void run(Task task, double share_of_timeout = 1);
  // For the tasks: see Communicator::meet.
  void meet(int rank);

  // It is raised when a run fails, so that kernels stop waiting. Null for none.
  void set_alarm(Alarm* alarm) { alarm_ = alarm; }
  // Whether a thread did not come back. Nothing that it may be using can then be freed.
  bool is_stuck() const { return is_stuck_; }

 private:
  struct State;

  void start(Task task, int first_rank);

  std::shared_ptr<State> state_;
  std::vector<std::thread> threads_;
  Alarm* alarm_ = nullptr;
  bool is_stuck_ = false;
};

}  // namespace nybble
