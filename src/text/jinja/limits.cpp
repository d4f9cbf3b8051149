#include "text/jinja/limits.h"

#include "core/error.h"

namespace nybble::jinja {
namespace {

thread_local Budget* active_budget = nullptr;

}  // namespace

Budget::Budget() { active_budget = this; }
Budget::~Budget() { active_budget = nullptr; }

void Budget::spend_steps(size_t steps) {
  if (active_budget == nullptr) return;
  active_budget->steps_ += steps;
  if (active_budget->steps_ > kMaxSteps) fail("rendering takes more than {} steps", kMaxSteps);
}

MemoryCharge::MemoryCharge(size_t bytes) : budget_(active_budget) { resize(bytes); }

MemoryCharge::~MemoryCharge() {
  if (budget_ != nullptr) budget_->live_bytes_ -= bytes_;
}

void MemoryCharge::resize(size_t bytes) {
  if (budget_ == nullptr) return;
  const size_t total = budget_->live_bytes_ - bytes_ + bytes;
  if (total > kMaxLiveBytes) fail("rendering needs more than {} bytes of memory", kMaxLiveBytes);
  budget_->live_bytes_ = total;
  bytes_ = bytes;
}

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("a text grows past the limit of {} bytes", kMaxTextBytes);
}

void check_item_count(size_t items) {
  if (items > kMaxItems) fail("a list grows past the limit of {} items", kMaxItems);
}

DepthGuard::DepthGuard(int& depth, int limit) : depth_(depth) {
  if (depth >= limit) fail("nesting or recursion goes deeper than {} levels", limit);
  ++depth;
}

}  // namespace nybble::jinja
