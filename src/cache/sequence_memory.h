// Gives sequences their cache pages and state slots, and with them the prefixes that others have
// computed.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "cache/page_pool.h"
#include "cache/sequence.h"
#include "cache/state_pool.h"

namespace nybble {

enum class PrefixReuse : uint8_t {
  none,
  pages,            // from any token
  pages_and_state,  // only from where recurrent state was saved
};

// The device makes these in order, before the next step.
struct DeviceCopy {
  enum class Of : uint8_t { page, state };
  Of kind;
  int from;
  int to;
};

class SequenceMemory {
 public:
  // The last `host_slots` of the slots lie in host memory.
  SequenceMemory(int pages, int slots, PrefixReuse reuse, int host_slots = 0);

  // What a waiting sequence would get now.
  struct PrefixHit {
    PagePool::Match match;
    int state_index = -1;
    int tokens = 0;        // that it need not compute
    int pages_needed = 0;  // by which free_pages() would fall
  };
  PrefixHit find_hit(const Sequence& sequence) const;
  // Whether `sequence` gains enough by waiting for tokens that `leader` has yet to compute.
  bool should_wait(const Sequence& sequence, const PrefixHit& offer, const Sequence& leader) const;
  // Needs a slot on the device that no sequence uses, and the offer's pages.
  void admit(Sequence& sequence, const PrefixHit& offer);

  // Takes pages for all of a running sequence's tokens, and `more`, or returns false.
  bool grow(Sequence& sequence, int more = 0);
  // The most rows that its next chunk may have: state can be saved only where a chunk ends.
  int row_limit(const Sequence& sequence) const;
  // Lets others find what it has computed.
  void publish(Sequence& sequence);
  // Leaves it with nothing computed.
  void release(Sequence& sequence);

  std::vector<DeviceCopy> take_copies() { return std::exchange(copies_, {}); }

  // These count what only the prefix cache holds.
  int free_pages() const { return pages_.available(); }
  int free_slots() const { return states_.available(); }

 private:
  void publish_pages(Sequence& sequence);
  void copy(DeviceCopy::Of kind, int from, int to);

  PrefixReuse reuse_;
  PagePool pages_;
  StatePool states_;
  std::vector<DeviceCopy> copies_;
};

}  // namespace nybble
