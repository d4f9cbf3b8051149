// Tries out, in a child process, work that its input can make crash, hang or swell.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>

namespace nybble {

struct IsolationLimits {
  std::chrono::milliseconds time;
  size_t memory_bytes;  // of address space, beyond what this process has
};

// Throws an Error with the message of the exception that `work` threw, or that says which limit it
// broke. `work` sees a copy of this process's memory and no open file. It must take no lock that
// another thread could hold, the log's included.
void run_isolated(const std::function<void()>& work, const IsolationLimits& limits);

}  // namespace nybble
