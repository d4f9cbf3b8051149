// Runs a block's threads in turn. A wave goes as far as it can before the next one starts, so a
// missing barrier shows as a wrong result.
#include <ucontext.h>

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "kernels/gpu/platform.h"

namespace nybble::gpu {
namespace {

constexpr int kMaxThreads = 1024;
// No power of two, which would put the top of every stack in the same set of the cache.
constexpr size_t kStackBytes = (size_t{64} << 10) + 448;

// For the compiler's own setjmp, which saves three words and makes no call.
using Place = void* [5];

enum class State { running, waits_for_wave, waits_for_block, polls, done };

// ucontext starts a fiber, once. Later switches are jumps.
struct Fiber {
  Place resume;
  bool started = false;
  State state = State::running;
  int exchanges = 0;
  Collective* collective = nullptr;
};

struct Block {
  int x = 0;
  int y = 0;
  int grid_x = 0;
  int current = 0;
  int wave_end = 0;
  bool has_moved = false;  // a thread has done more than poll since the pollers last looked
  const std::function<void(void*)>* body = nullptr;
  void* shared = nullptr;
  Place scheduler;
  Fiber fibers[kMaxThreads];
  void* operands[kMaxThreads];
  Message messages[2][kMaxThreads];
};
// Each of the host's threads is a device of its own, so that ranks can wait for each other.
constinit thread_local Block block{};
thread_local const std::unique_ptr<char[]> kStacks{new char[kMaxThreads * kStackBytes]};

void serve_blocks();

[[gnu::noinline]] void start_current() {
  block.fibers[block.current].started = true;
  thread_local ucontext_t context;
  getcontext(&context);
  context.uc_stack = {kStacks.get() + block.current * kStackBytes, 0, kStackBytes};
  makecontext(&context, serve_blocks, 0);
  setcontext(&context);
}

// Goes to the wave's next thread that can run, or after its last to the scheduler.
[[gnu::noinline]] void go_on() {
  while (++block.current < block.wave_end) {
    Fiber& fiber = block.fibers[block.current];
    if (fiber.state != State::running) continue;
    if (!fiber.started) start_current();
    __builtin_longjmp(fiber.resume, 1);
  }
  __builtin_longjmp(block.scheduler, 1);
}

[[gnu::noinline]] void wait(State state) {
  Fiber& fiber = block.fibers[block.current];
  fiber.state = state;
  block.has_moved = block.has_moved || state != State::polls;
  if (__builtin_setjmp(fiber.resume) == 0) go_on();
}

void serve_blocks() {
  for (;;) {
    (*block.body)(block.shared);
    wait(State::done);
  }
}

[[gnu::noinline]] void run_until_all_wait(int first, int end) {
  block.current = first - 1;
  block.wave_end = end;
  if (__builtin_setjmp(block.scheduler) == 0) go_on();
}

// Lets threads [first, end) go on if all that have not returned are in `state`.
bool release(int first, int end, State state) {
  int waiting = 0;
  for (int i = first; i < end; ++i) {
    if (block.fibers[i].state == State::done) continue;
    if (block.fibers[i].state != state) return false;
    ++waiting;
  }
  for (int i = first; i < end; ++i) {
    if (block.fibers[i].state == state) block.fibers[i].state = State::running;
  }
  return waiting > 0;
}

// Lets the threads that poll look again, if anything may have changed.
bool release_pollers(int threads) {
  if (!std::exchange(block.has_moved, false)) return false;
  bool any = false;
  for (Fiber& fiber : std::span(block.fibers, threads)) {
    any = any || fiber.state == State::polls;
    if (fiber.state == State::polls) fiber.state = State::running;
  }
  return any;
}

void run_wave(int first, int end) {
  for (run_until_all_wait(first, end); release(first, end, State::waits_for_wave);
       run_until_all_wait(first, end)) {
    Collective* collective = block.fibers[first].collective;
    for (int i = first; i < end; ++i) {
      if (std::exchange(block.fibers[i].collective, nullptr) != collective) {
        fail("threads {} and {} of block ({}, {}) are not at the same instruction", first, i,
             block.x, block.y);
      }
    }
    if (collective != nullptr) collective(block.operands + first);
  }
}

void run_block(int x, int y, int threads) {
  block.x = x;
  block.y = y;
  std::for_each_n(block.fibers, threads, [](Fiber& fiber) {
    fiber.started = fiber.state == State::done;  // one that was left waiting starts afresh
    fiber.state = State::running;
    fiber.exchanges = 0;
    fiber.collective = nullptr;
  });
  do {
    for (int first = 0; first < threads; first += kWaveLanes) {
      run_wave(first, std::min(first + kWaveLanes, threads));
    }
  } while (release(0, threads, State::waits_for_block) || release_pollers(threads));
  for (int i = 0; i < threads; ++i) {
    if (block.fibers[i].state == State::done) continue;
    fail("thread {} of block ({}, {}) waits for ever", i, x, y);
  }
}

}  // namespace

int thread_index() { return block.current; }
int block_x() { return block.x; }
int block_y() { return block.y; }
int block_number() { return block.y * block.grid_x + block.x; }
void block_sync() { wait(State::waits_for_block); }

void wait_until(const std::function<bool()>& holds) {
  while (!holds()) wait(State::polls);
  block.has_moved = true;
}

const Message* exchange(const Message& mine) {
  Message* messages = block.messages[block.fibers[block.current].exchanges++ % 2];
  messages[block.current] = mine;
  wait(State::waits_for_wave);
  return &messages[block.current / kWaveLanes * kWaveLanes];
}

void together(Collective* collective, void* operands) {
  block.fibers[block.current].collective = collective;
  block.operands[block.current] = operands;
  wait(State::waits_for_wave);
}

void run_grid(const Stream& stream, Grid grid, int threads, size_t shared_bytes,
              std::function<void(void*)> thread) {
  if (grid.x < 1 || grid.y < 1 || grid.y > 65535) fail("a grid of {} by {}", grid.x, grid.y);
  if (shared_bytes > stream.shared_bytes)
    fail("a block of {} bytes of shared memory", shared_bytes);
  stream.largest_block = std::max(stream.largest_block, shared_bytes);
  if (stream.recording != nullptr) {
    stream.recording->emplace_back(
        [=, thread = std::move(thread)] { run_grid({}, grid, threads, shared_bytes, thread); });
    return;
  }
  struct alignas(1024) Kibibyte {
    std::byte bytes[1024];
  };
  std::vector<Kibibyte> shared(ceil_div(shared_bytes, 1024));
  block.body = &thread;
  block.grid_x = grid.x;
  block.shared = shared.data();
  for (int y = 0; y < grid.y; ++y) {
    for (int x = 0; x < grid.x; ++x) {
      std::memset(shared.data(), 0xFF, shared_bytes);  // NaN in any format
      run_block(x, y, threads);
    }
  }
}

}  // namespace nybble::gpu
