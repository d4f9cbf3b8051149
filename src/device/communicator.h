// What a rank's collectives need to reach the other ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/shard.h"

namespace nybble {

// A mailbox takes one rank's messages. It has a lane for each block of a kernel, and a lane has a
// flag and two halves, which rounds use in turn. The flag is the number of the last round that was
// sent. A sender is never more than one round ahead, since each round also waits for the receiver.
inline constexpr int kMailLanes = 64;
inline constexpr size_t kFlagBytes = 128;
inline constexpr size_t kHalfLaneBytes = size_t{32} << 10;
inline constexpr size_t kMailFlagsBytes = kMailLanes * kFlagBytes;
inline constexpr size_t kMailboxBytes = kMailFlagsBytes + kHalfLaneBytes * 2 * kMailLanes;

// In host memory that kernels can reach. The host keeps the time, so kernels need no clock.
struct Alarm {
  uint32_t raised;              // by the host: kernels then wait no longer
  uint32_t missing[kMaxRanks];  // by kernels: not 0 for a rank whose message did not come
};

// Kernels take this as it is.
struct Mail {
  int rank = 0;
  int size = 1;
  int lanes = kMailLanes;  // that are in use
  // This rank's mailbox on each other card, or its one in host memory. The rest are null.
  std::byte* targets[kMaxRanks] = {};
  const std::byte* sources = nullptr;  // a mailbox for each rank, one after another
  uint32_t* rounds = nullptr;          // [lanes], on this device: how many each has finished
  Alarm* alarm = nullptr;
};

struct Communicator {
  Mail mail;
  // Returns when every rank's thread has called it. Throws if one does not come.
  std::function<void()> meet;
  // Queues the sum of that many BF16 values, in place. Empty without NCCL or RCCL.
  std::function<void(void* values, size_t count)> library_sum;
  // Backend::barrier(), if ranks share a card. Otherwise empty.
  std::function<void()> hold_next_kernel;

  // While this is set, collectives act as with no communicator, so ranks need not keep in step.
  bool is_alone = false;
  // An exchange is then two launches, and the threads meet between them. So no kernel waits for one
  // that has not been launched, and a driver call that waits for the whole card cannot deadlock.
  bool takes_turns = false;

  bool shares_card() const { return hold_next_kernel != nullptr; }
};

// Null for a rank that is alone.
inline Communicator* if_connected(Communicator* peers) {
  return peers != nullptr && !peers->is_alone ? peers : nullptr;
}

}  // namespace nybble
