// A block's side of one round of an exchange between ranks. device/communicator.h has the layout.
// Block b of a rank waits only for block b of the others, so blocks may run in any order.
#pragma once

#include "device/communicator.h"
#include "kernels/gpu/common.h"

namespace nybble::gpu {

// A launch does both, unless the ranks take turns.
struct Turn {
  bool sends = true;
  bool receives = true;
};

// Every thread of the block makes one after pdl_wait(), and makes the same calls to `post` and
// `await`. Another GPU writes the mailboxes, so each access is volatile.
class MailLane {
 public:
  NYBBLE_DEVICE explicit MailLane(const Mail& mail) : mail_(mail) {
    if (mail.size > 1) round_ = *counter() + 1;
    half_ = kMailFlagsBytes + (2 * block_x() + round_ % 2) * kHalfLaneBytes;
  }

  template <class Word>
  NYBBLE_DEVICE void send(int index, Word word) const {
    NYBBLE_UNROLL
    for (std::byte* target : mail_.targets) {
      if (target != nullptr) reinterpret_cast<volatile Word*>(target + half_)[index] = word;
    }
  }

  // Tells the others that all has been sent.
  NYBBLE_DEVICE void post() const {
    if (mail_.size == 1) return;
    fence_system();
    block_sync();
    if (thread_index() != 0) return;
    NYBBLE_UNROLL
    for (std::byte* target : mail_.targets) {
      if (target != nullptr)
        *reinterpret_cast<volatile uint32_t*>(target + block_x() * kFlagBytes) = round_;
    }
  }

  // Returns when all the others have posted, or the host has raised the alarm.
  NYBBLE_DEVICE void await() const {
    if (mail_.size == 1) return;
    if (thread_index() < mail_.size && thread_index() != mail_.rank) wait_for(thread_index());
    block_sync();
    if (thread_index() == 0) *counter() = round_;
  }

  template <class Word>
  NYBBLE_DEVICE Word receive(int rank, int index) const {
    return reinterpret_cast<const volatile Word*>(mailbox(rank) + half_)[index];
  }

 private:
  // The alarm is across the bus, and a look at it would delay a flag that is about to come.
  static constexpr uint32_t kPollsPerLook = 256;

  NYBBLE_DEVICE volatile uint32_t* counter() const { return mail_.rounds + block_x(); }
  NYBBLE_DEVICE const std::byte* mailbox(int rank) const {
    return mail_.sources + rank * kMailboxBytes;
  }

  NYBBLE_DEVICE void wait_for(int rank) const {
    const auto* flag =
        reinterpret_cast<const volatile uint32_t*>(mailbox(rank) + block_x() * kFlagBytes);
    volatile Alarm* alarm = mail_.alarm;
    for (uint32_t polls = 1; static_cast<int32_t>(*flag - round_) < 0; ++polls) {
      if (polls % kPollsPerLook != 0 || alarm->raised == 0) continue;
      // After the alarm ranks drift apart, so only the first to be missed is to blame.
      uint32_t missed = 0;
      NYBBLE_UNROLL
      for (int other = 0; other < kMaxRanks; ++other) missed |= alarm->missing[other];
      if (missed == 0) alarm->missing[rank] = 1;
      break;
    }
    fence_system();
  }

  const Mail& mail_;
  uint32_t round_ = 0;
  size_t half_;
};

// Launches kernel_for(mail, turn) for one round, on at most lanes_of(peers) blocks.
template <class Make>
void launch_round(const Stream& stream, Communicator* peers, int blocks, const Make& kernel_for) {
  if (peers == nullptr) return launch(stream, {blocks}, kernel_for(Mail{}, Turn{}));
  if (peers->takes_turns) {
    launch(stream, {blocks}, kernel_for(peers->mail, Turn{.receives = false}));
    peers->meet();
  }
  launch(stream, {blocks}, kernel_for(peers->mail, Turn{.sends = !peers->takes_turns}));
  // A kernel that started early would hold the SMs that the other rank needs to get here.
  if (peers->shares_card()) peers->hold_next_kernel();
}

inline int lanes_of(const Communicator* peers) {
  return peers != nullptr ? peers->mail.lanes : kMailLanes;
}

}  // namespace nybble::gpu
