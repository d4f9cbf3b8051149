#include "kernels/cpu/threads.h"

#include <hwy/cache_control.h>

#include <chrono>
#include <system_error>

#include "base/error.h"

namespace nybble::cpu {
namespace {

// Longer than the gaps between the kernels of a step, and than it takes to wake a thread.
constexpr std::chrono::microseconds kSpinTime{200};

// Whether `ready` came true in that time. A thread that yields lets others have its core meanwhile.
template <class Ready>
bool spin_until(const Ready& ready, bool yield) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 128; ++i) {
      if (ready()) return true;
      hwy::Pause();
    }
    if (yield) std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

Threads::Threads(int count) {
  try {
    while (this->count() < count) workers_.emplace_back([this] { serve(); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} CPU threads: {}. Ask for fewer", count, error.what());
  }
}

Threads::~Threads() { stop(); }

void Threads::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Threads::run_erased(int tasks, const void* work, Call call) {
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(work, task);
    return;
  }
  work_ = work;
  call_ = call;
  tasks_ = tasks;
  unfinished_ = tasks;
  untaken_ = tasks;
  if (sleeping_workers_ > 0) {
    const std::lock_guard lock(mutex_);
    work_arrived_.notify_all();
  }
  take_tasks();

  const auto finished = [this] { return unfinished_ == 0; };
  if (spin_until(finished, false)) return;
  std::unique_lock lock(mutex_);
  caller_sleeps_ = true;
  work_finished_.wait(lock, finished);
  caller_sleeps_ = false;
}

void Threads::take_tasks() {
  int done = 0;
  for (int left = untaken_--; left > 0; left = untaken_--, ++done) call_(work_, tasks_ - left);
  if (done > 0 && (unfinished_ -= done) == 0 && caller_sleeps_) {
    const std::lock_guard lock(mutex_);
    work_finished_.notify_one();
  }
}

void Threads::serve() {
  const auto has_work = [this] { return untaken_ > 0; };
  for (;;) {
    if (!spin_until(has_work, true)) {
      std::unique_lock lock(mutex_);
      ++sleeping_workers_;
      work_arrived_.wait(lock, [&] { return stopping_ || has_work(); });
      --sleeping_workers_;
      if (stopping_) return;
    }
    take_tasks();
  }
}

}  // namespace nybble::cpu
