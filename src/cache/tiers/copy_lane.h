// Transfers in one direction between the cache and host memory, on a stream of their own. They are
// queued a part at a time, since each copy costs the engine's thread a few microseconds.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "cache/cache_storage.h"
#include "device/backend.h"

namespace nybble {

// Appends the copies that fill `to` from `from`. Both have the same number of bytes.
void append_copies(const Extents& to, const Extents& from, std::vector<RangeCopy>& copies);

class CopyLane {
 public:
  explicit CopyLane(Backend& backend) : backend_(backend), stream_(backend.make_copy_stream()) {}

  // The copies follow all the work that the back end has been given so far.
  void add(std::vector<RangeCopy> copies, bool within_host, std::function<void()> on_done);
  // Queues as much as takes the calling thread about a millisecond.
  void issue();
  // Calls on_done for the transfers that have ended, in order. It does not wait.
  void poll();
  // Skips what is not queued yet. The back end's later work waits for the rest, so it may reuse
  // their blocks and slots. Each on_done is still called.
  void abandon();

  int pending() const { return static_cast<int>(transfers_.size()); }

 private:
  struct Transfer {
    std::vector<RangeCopy> copies;
    bool within_host;
    std::function<void()> on_done;
    std::unique_ptr<Event> start;
    size_t issued = 0;
    std::unique_ptr<Event> end;  // null until all are issued
  };

  std::unique_ptr<Event> mark();

  Backend& backend_;
  std::unique_ptr<CopyStream> stream_;
  std::deque<Transfer> transfers_;
};

}  // namespace nybble
