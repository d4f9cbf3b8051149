// Tries out, in a child process, work that its input can make crash, hang or swell.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <stdexcept>
#include <stop_token>

namespace nybble {

struct IsolationLimits {
  std::chrono::seconds cpu_time;
  std::chrono::milliseconds wall_time;
  size_t memory_bytes;  // of address space, beyond what this process has
};

// The work was given up through no fault of its input, and may succeed another time.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Returns what `work` returned. Throws an Error with the message of the exception that it threw, or
// that says which limit it broke; for the wall time, or on `stop`, throws Unavailable. `work` sees
// a copy of this process's memory and no open file. It must take no lock that another thread could
// hold, the log's included.
size_t run_isolated(const std::function<size_t()>& work, const IsolationLimits& limits,
                    const std::stop_token& stop = {});

}  // namespace nybble
