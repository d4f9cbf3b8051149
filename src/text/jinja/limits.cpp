#include "text/jinja/limits.h"

#include "base/error.h"

namespace nybble::jinja {
namespace {

// A fuzzer meets the limits sooner, so that what it finds slow is work that escapes them.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
constexpr size_t kShrink = 1024;
#else
constexpr size_t kShrink = 1;
#endif

thread_local Budget* active_budget = nullptr;

}  // namespace

Budget::Budget() { active_budget = this; }
Budget::~Budget() { active_budget = nullptr; }

void Budget::spend_steps(size_t steps) {
  if (active_budget == nullptr) return;
  active_budget->steps_ += steps;
  if (active_budget->steps_ > kMaxSteps / kShrink)
    fail("rendering takes more than {} steps", kMaxSteps);
}

MemoryCharge::MemoryCharge(size_t bytes) : budget_(active_budget) { resize(bytes); }

MemoryCharge::~MemoryCharge() {
  if (budget_ != nullptr) budget_->live_bytes_ -= bytes_;
}

void MemoryCharge::resize(size_t bytes) {
  if (budget_ == nullptr) return;
  const size_t total = budget_->live_bytes_ - bytes_ + bytes;
  if (total > kMaxLiveBytes / kShrink)
    fail("rendering needs more than {} bytes of memory", kMaxLiveBytes);
  budget_->live_bytes_ = total;
  bytes_ = bytes;
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes / kShrink)
    fail("a text grows past the limit of {} bytes", kMaxTextBytes);
}

void check_item_count(size_t items) {
  if (items > kMaxItems / kShrink) fail("a list grows past the limit of {} items", kMaxItems);
}

DepthGuard::DepthGuard(int& depth, int limit) : depth_(depth) {
  if (depth >= limit) fail("nesting or recursion goes deeper than {} levels", limit);
  ++depth;
}

}  // namespace nybble::jinja
