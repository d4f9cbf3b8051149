#include "cache/tiers/copy_lane.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

namespace nybble {
namespace {

// A step's own uploads may have to wait for one copy.
constexpr size_t kMaxCopyBytes = size_t{4} << 20;
// The thread's time is counted in the bytes that it could copy itself.
constexpr int64_t kIssueBudget = int64_t{16} << 20;
constexpr int64_t kQueueingCost = int64_t{32} << 10;

}  // namespace

void append_copies(const Extents& to, const Extents& from, std::vector<RangeCopy>& copies) {
  auto next = from.begin();
  std::span<std::byte> source;
  for (std::span<std::byte> target : to) {
    while (!target.empty()) {
      while (source.empty()) source = *next++;
      const size_t bytes = std::min({target.size(), source.size(), kMaxCopyBytes});
      copies.push_back({target.data(), source.data(), bytes});
      target = target.subspan(bytes);
      source = source.subspan(bytes);
    }
  }
}

void CopyLane::add(std::vector<RangeCopy> copies, bool within_host, std::function<void()> on_done) {
  transfers_.push_back({std::move(copies), within_host, std::move(on_done), backend_.make_event()});
  transfers_.back().start->record();
}

// A GPU's driver would make a copy within the host at once, having waited for the stream.
void CopyLane::issue() {
  int64_t budget = kIssueBudget;
  for (Transfer& transfer : transfers_) {
    if (transfer.end != nullptr) continue;
    if (transfer.within_host && !transfer.start->has_passed()) return;
    if (transfer.issued == 0) stream_->wait_for(*transfer.start);
    for (; transfer.issued < transfer.copies.size(); ++transfer.issued) {
      if (budget <= 0) return;
      const auto [to, from, bytes] = transfer.copies[transfer.issued];
      if (transfer.within_host) {
        std::memcpy(to, from, bytes);
      } else {
        stream_->copy(to, from, bytes);
      }
      const bool is_queued = backend_.is_asynchronous() && !transfer.within_host;
      budget -= is_queued ? kQueueingCost : static_cast<int64_t>(bytes);
    }
    transfer.end = mark();
  }
}

void CopyLane::poll() {
  while (!transfers_.empty() && transfers_.front().end && transfers_.front().end->has_passed()) {
    const std::function<void()> on_done = std::move(transfers_.front().on_done);
    transfers_.pop_front();
    on_done();
  }
}

void CopyLane::abandon() {
  for (Transfer& transfer : transfers_) {
    if (transfer.end == nullptr) transfer.end = mark();
  }
  if (!transfers_.empty()) backend_.wait_for(*transfers_.back().end);
}

std::unique_ptr<Event> CopyLane::mark() {
  std::unique_ptr<Event> event = stream_->make_event();
  event->record();
  return event;
}

}  // namespace nybble
