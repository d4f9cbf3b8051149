// Bounds the memory of the log-probabilities that wait to be sent to clients.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <span>

#include "engine/request.h"

namespace nybble::server {

// An upper bound for one token's scores, with the slack of their vectors and of the allocator.
constexpr size_t logprob_bytes(size_t alternatives) { return 128 + 16 * alternatives; }
size_t logprob_bytes(std::span<const TokenLogprobs> positions);
// What a stream's update with scores holds beside them, until it is written.
inline constexpr size_t kQueuedUpdateBytes = 512;

// The server's. Every method may be called from any thread.
class LogprobBudget {
 public:
  explicit LogprobBudget(size_t bytes) : limit_(bytes) {}

  size_t request_limit() const { return limit_ / 2; }
  size_t used() const;
  // Throws a 503 if there is no room.
  void take(size_t bytes);
  // Call it once the memory is freed. After a large fall, the pages go back to the system.
  void give_back(size_t bytes);

 private:
  const size_t limit_;
  mutable std::mutex mutex_;
  size_t used_ = 0;
  size_t peak_ = 0;  // since pages last went back
};

// One request's part of the budget. The engine thread charges it while the connection releases it.
class LogprobAccount {
 public:
  explicit LogprobAccount(LogprobBudget& budget) : budget_(budget) {}
  LogprobAccount(const LogprobAccount&) = delete;
  LogprobAccount& operator=(const LogprobAccount&) = delete;
  ~LogprobAccount() { release(held_); }

  // Throws a 400 if that much more would pass a request's limit.
  void check(size_t bytes) const;
  // Throws that, or the budget's 503.
  void charge(size_t bytes);
  void release(size_t bytes);

 private:
  LogprobBudget& budget_;
  std::atomic<size_t> held_ = 0;
};

}  // namespace nybble::server
