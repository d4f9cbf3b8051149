#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace nybble::cpu {

// A parallel loop for work of a few microseconds, on cores that others may be using too.
//
// hwy::ThreadPool's workers either spin for ever or sleep after every loop, and its caller spins
// until each has woken. Here a worker spins only briefly, and the caller waits only for tasks that
// were taken, so a worker that is asleep or has lost its core holds nothing up.
class Threads {
 public:
  explicit Threads(int count);  // the caller is one of them
  ~Threads();

  int count() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls work(task) for each task below `tasks`, and returns when all are done.
  template <class Work>
  void run(int tasks, const Work& work) {
    run_erased(tasks, &work,
               [](const void* erased, int task) { (*static_cast<const Work*>(erased))(task); });
  }

  // Calls work(first, end) on ranges that cover `items`. Each item takes about `item_cycles`.
  template <class Work>
  void run_ranges(int items, int64_t item_cycles, const Work& work) {
    const int64_t worthwhile = std::max<int64_t>(1, items * item_cycles / kMinTaskCycles);
    const int64_t tasks = std::min<int64_t>({worthwhile, items, kTasksPerThread * count()});
    run(static_cast<int>(tasks), [&](int64_t task) {
      work(static_cast<int>(items * task / tasks), static_cast<int>(items * (task + 1) / tasks));
    });
  }

 private:
  static constexpr int kMinTaskCycles = 4000;  // handing one to another core costs about 500
  static constexpr int kTasksPerThread = 8;    // so that a slow core can take fewer

  using Call = void (*)(const void* work, int task);
  void run_erased(int tasks, const void* work, Call call);
  void take_tasks();
  void serve();
  void stop();

  // The current loop. A thread reads these only while it holds one of its tasks.
  const void* work_ = nullptr;
  Call call_ = nullptr;
  int tasks_ = 0;
  std::atomic<int> untaken_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;

  alignas(64) std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable work_finished_;
  std::atomic<int> sleeping_workers_ = 0;
  std::atomic<bool> caller_sleeps_ = false;
  bool stopping_ = false;
  std::vector<std::thread> workers_;
};

}  // namespace nybble::cpu
