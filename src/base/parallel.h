#pragma once

#include <cstddef>
#include <functional>

namespace nybble {

// Calls task(0) to task(count - 1) on at most `threads` threads, the caller's among them. After an
// exception no more tasks start, and the first one is thrown again.
void run_in_parallel(size_t count, int threads, const std::function<void(size_t)>& task);

}  // namespace nybble
