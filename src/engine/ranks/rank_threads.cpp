#include "engine/ranks/rank_threads.h"

#include <atomic>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "kernels/catalog/kernel_fault.h"

namespace nybble {
namespace {

// After a failure, for the other ranks to notice it.
constexpr std::chrono::seconds kGraceTime{3};

// Ends the task of a rank that waited for one that is to blame.
struct LeftWaiting : Error {
  LeftWaiting() : Error("another rank has failed") {}
};

}  // namespace

// Sets of ranks are masks.
struct RankThreads::State {
  std::vector<Backend*> ranks;
  std::chrono::duration<double> timeout;

  std::mutex mutex;  // guards the rest
  std::condition_variable started;
  std::condition_variable ended;
  std::condition_variable met;
  Task task;
  unsigned unstarted = 0;
  unsigned running = 0;
  unsigned meeting = 0;
  uint64_t meetings = 0;
  bool stopping = false;
  // Of this run.
  bool has_failed = false;
  unsigned absent = 0;  // from a meeting, when it failed
  int faulty = 0;
  std::exception_ptr fault;

  unsigned all() const { return (1U << ranks.size()) - 1; }

  void give_up() {
    if (!std::exchange(has_failed, true) && meeting != 0) absent = all() & ~meeting;
    met.notify_all();
    ended.notify_all();
  }

  void perform(int rank) {
    std::exception_ptr thrown;
    try {
      ranks[rank]->bind_thread();
      task(rank);
    } catch (...) {
      thrown = std::current_exception();
    }
    const std::lock_guard lock(mutex);
    if (thrown && !has_failed) {
      faulty = rank;
      fault = std::exchange(thrown, nullptr);
      give_up();
    }
    running &= ~(1U << rank);
    ended.notify_all();
  }

  void serve(int rank) {
    std::unique_lock lock(mutex);
    while (true) {
      started.wait(lock, [&] { return stopping || (unstarted >> rank & 1) != 0; });
      if (stopping) return;
      unstarted &= ~(1U << rank);
      lock.unlock();
      perform(rank);
      lock.lock();
    }
  }

  std::string name(int rank) const {
    const DeviceKind kind = ranks[rank]->device().kind;
    if (kind == DeviceKind::cpu) return format_text("rank {}", rank);
    return format_text("rank {} ({}:{})", rank, kind == DeviceKind::cuda ? "cuda" : "hip",
                       ranks[rank]->device_index());
  }

  [[noreturn]] void throw_fault() const {
    try {
      std::rethrow_exception(fault);
    } catch (const KernelFault& error) {
      throw KernelFault(error.kernel(),
                        Error(format_text("on {}, {}", name(faulty), error.what())));
    } catch (const std::exception& error) {
      fail("{} has failed: {}", name(faulty), error.what());
    }
  }

  [[noreturn]] void throw_late(unsigned late, double seconds) const {
    std::string names;
    for (; late != 0; late &= late - 1)
      names += (names.empty() ? "" : " and ") + name(std::countr_zero(late));
    fail("{} did not answer within {:g} s; if it is only slow, raise --distributed-timeout-seconds",
         names, seconds);
  }
};

RankThreads::RankThreads(std::span<Backend* const> ranks, double timeout_seconds)
    : state_(std::make_shared<State>()) {
  state_->ranks.assign(ranks.begin(), ranks.end());
  state_->timeout = std::chrono::duration<double>(timeout_seconds);
  for (int rank = 0; rank < std::ssize(ranks); ++rank)
    threads_.emplace_back([state = state_, rank] { state->serve(rank); });
}

RankThreads::~RankThreads() {
  {
    const std::lock_guard lock(state_->mutex);
    state_->stopping = true;
  }
  state_->started.notify_all();
  for (std::thread& thread : threads_) is_stuck_ ? thread.detach() : thread.join();
}

void RankThreads::start(Task task, int first_rank) {
  if (is_stuck_) fail("a rank has stopped answering");
  State& state = *state_;
  {
    const std::lock_guard lock(state.mutex);
    state.task = std::move(task);
    state.running = state.all();
    state.unstarted = state.all() >> first_rank << first_rank;
    state.meeting = state.absent = 0;
    state.has_failed = false;
    state.fault = nullptr;
  }
  state.started.notify_all();
}

void RankThreads::run_to_end(const Task& task) {
  State& state = *state_;
  start(task, 1);
  state.perform(0);
  std::unique_lock lock(state.mutex);
  state.ended.wait(lock, [&] { return state.running == 0; });
  state.task = nullptr;
  if (state.fault) state.throw_fault();
  if (state.has_failed) state.throw_late(state.absent, state.timeout.count());
}

void RankThreads::run(Task task, double share_of_timeout) {
  State& state = *state_;
  start(std::move(task), 0);
  std::unique_lock lock(state.mutex);
  const auto limit = state.timeout * share_of_timeout;
  if (!state.ranks.front()->is_asynchronous())
    state.ended.wait(lock, [&] { return state.running != state.all() || state.has_failed; });
  state.ended.wait_for(lock, limit, [&] { return state.running == 0 || state.has_failed; });
  if (state.running == 0 && !state.has_failed) {
    state.task = nullptr;
    return;
  }

  const unsigned unfinished = state.running;
  state.give_up();
  if (alarm_ != nullptr) std::atomic_ref(alarm_->raised).store(1);
  is_stuck_ = !state.ended.wait_for(lock, kGraceTime, [&] { return state.running == 0; });
  if (!is_stuck_) state.task = nullptr;
  if (state.fault) state.throw_fault();
  unsigned missed = 0;
  for (size_t rank = 0; alarm_ != nullptr && rank < state.ranks.size(); ++rank)
    missed |= (std::atomic_ref(alarm_->missing[rank]).load() != 0 ? 1U : 0U) << rank;
  // The best evidence comes first.
  for (const unsigned late : {missed, state.absent, state.running}) {
    if (late != 0) state.throw_late(late, limit.count());
  }
  state.throw_late(unfinished, limit.count());
}

void RankThreads::meet(int rank) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (state.has_failed) throw LeftWaiting();
  state.meeting |= 1U << rank;
  if (state.meeting == state.all()) {
    state.meeting = 0;
    ++state.meetings;
    state.met.notify_all();
    return;
  }
  const uint64_t before = state.meetings;
  state.met.wait_for(lock, state.timeout,
                     [&] { return state.meetings != before || state.has_failed; });
  if (state.meetings != before) return;
  state.give_up();
  throw LeftWaiting();
}

}  // namespace nybble
