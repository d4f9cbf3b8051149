// Runs a block's threads in turn. A wave goes as far as it can before the next one starts, so a
// missing barrier shows as a wrong result.
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <vector>

#include "backends/gpu/platform.h"
#include "core/error.h"

namespace nybble::gpu {
namespace {

constexpr size_t kStackBytes = size_t{64} << 10;

// ucontext starts a fiber, once. Later switches are jumps, which make no system call.
struct Fiber {
  jmp_buf resume;
  bool started = false;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  bool done = false;
  int exchanges = 0;
  enum class Waiting { no, for_wave, for_block } waiting = Waiting::no;
};

struct Block {
  int x = 0;
  int y = 0;
  int current = 0;
  const std::function<void()>* body = nullptr;
  jmp_buf scheduler;
  std::vector<Fiber> fibers{1024};
  std::vector<Message> messages[2] = {std::vector<Message>(1024), std::vector<Message>(1024)};
} block;

void wait(Fiber::Waiting reason) {
  Fiber& fiber = block.fibers[block.current];
  fiber.waiting = reason;
  if (_setjmp(fiber.resume) == 0) _longjmp(block.scheduler, 1);
}

// Lets threads [first, end) go on if all that have not returned wait for `reason`.
bool release(int first, int end, Fiber::Waiting reason) {
  const auto from = block.fibers.begin() + first;
  const auto to = block.fibers.begin() + end;
  if (std::all_of(from, to, [](const Fiber& fiber) { return fiber.done; }) ||
      std::any_of(from, to,
                  [&](const Fiber& fiber) { return !fiber.done && fiber.waiting != reason; })) {
    return false;
  }
  std::for_each(from, to, [](Fiber& fiber) { fiber.waiting = Fiber::Waiting::no; });
  return true;
}

void serve_blocks() {
  for (;;) {
    (*block.body)();
    block.fibers[block.current].done = true;
    wait(Fiber::Waiting::no);
  }
}

void switch_to(Fiber& fiber) {
  if (_setjmp(block.scheduler) != 0) return;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, serve_blocks, 0);
  setcontext(&context);
}

void reset(Fiber& fiber) {
  fiber.started = fiber.done;  // one that was left waiting starts afresh
  fiber.done = false;
  fiber.exchanges = 0;
  fiber.waiting = Fiber::Waiting::no;
}

void run_wave(int first, int end) {
  do {
    for (block.current = first; block.current < end; ++block.current) {
      Fiber& fiber = block.fibers[block.current];
      if (!fiber.done) switch_to(fiber);
    }
  } while (release(first, end, Fiber::Waiting::for_wave));
}

}  // namespace

int thread_index() { return block.current; }
int block_x() { return block.x; }
int block_y() { return block.y; }
void block_sync() { wait(Fiber::Waiting::for_block); }

const Message* exchange(const Message& mine) {
  std::vector<Message>& messages = block.messages[block.fibers[block.current].exchanges++ % 2];
  messages[block.current] = mine;
  wait(Fiber::Waiting::for_wave);
  return &messages[block.current / kWaveLanes * kWaveLanes];
}

void run_block(int x, int y, int threads, const std::function<void()>& thread) {
  block.x = x;
  block.y = y;
  block.body = &thread;
  std::for_each_n(block.fibers.begin(), threads, reset);
  do {
    for (int first = 0; first < threads; first += kWaveLanes) {
      run_wave(first, std::min(first + kWaveLanes, threads));
    }
  } while (release(0, threads, Fiber::Waiting::for_block));
  for (int i = 0; i < threads; ++i) {
    if (!block.fibers[i].done) fail("thread {} of block ({}, {}) waits for ever", i, x, y);
  }
}

}  // namespace nybble::gpu
