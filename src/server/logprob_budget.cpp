#include "server/logprob_budget.h"

#include <malloc.h>

#include <algorithm>

#include "server/http/errors.h"

namespace nybble::server {
namespace {

// Trimming walks the allocator's free lists, so it has to be worth that.
constexpr size_t kMinTrimmedBytes = size_t{8} << 20;

}  // namespace

size_t logprob_bytes(std::span<const TokenLogprobs> positions) {
  return positions.empty() ? 0 : positions.size() * logprob_bytes(positions.front().top.size());
}

size_t LogprobBudget::used() const {
  const std::lock_guard lock(mutex_);
  return used_;
}

void LogprobBudget::take(size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (bytes > limit_ - used_) {
    throw ApiError(503, format_text("the requests in progress fill --max-logprobs-bytes, which is "
                                    "{}, with log-probabilities; try again shortly",
                                    limit_));
  }
  used_ += bytes;
  peak_ = std::max(peak_, used_);
}

void LogprobBudget::give_back(size_t bytes) {
  {
    const std::lock_guard lock(mutex_);
    used_ -= bytes;
    if (peak_ - used_ < kMinTrimmedBytes) return;
    peak_ = used_;
  }
  // Scores are many small blocks, whose pages glibc would keep.
  malloc_trim(0);
}

void LogprobAccount::check(size_t bytes) const {
  if (held_ + bytes <= budget_.request_limit()) return;
  throw ApiError(400,
                 format_text("the request's log-probabilities need {} bytes, and one request may "
                             "hold {}, half of --max-logprobs-bytes; ask for fewer tokens, choices "
                             "or alternatives, or stream the reply and read it as it comes",
                             held_ + bytes, budget_.request_limit()),
                 "logprobs");
}

void LogprobAccount::charge(size_t bytes) {
  if (bytes == 0) return;
  check(bytes);
  budget_.take(bytes);
  held_ += bytes;
}

void LogprobAccount::release(size_t bytes) {
  if (bytes == 0) return;
  held_ -= bytes;
  budget_.give_back(bytes);
}

}  // namespace nybble::server
