// Ranks on the CPU are threads. Each leaves its part in its mailbox, and reads the others' once
// they have all met. A mailbox's lanes serve as one here.
#include "device/communicator.h"
#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

constexpr size_t kRoundFloats = kMailLanes * kHalfLaneBytes / sizeof(float);

// Rank r's message has `count` floats. Calls send(first, end, to) for each part of it, and then
// receive(first, end, from), where from[r] is that part of rank r's.
template <class Send, class Receive>
void exchange(Communicator& peers, size_t count, const Send& send, const Receive& receive) {
  const Mail& mail = peers.mail;
  for (size_t first = 0; first < count; first += kRoundFloats) {
    const size_t end = std::min(count, first + kRoundFloats);
    const size_t half = kMailFlagsBytes + ++*mail.rounds % 2 * kRoundFloats * sizeof(float);
    send(first, end, reinterpret_cast<float*>(mail.targets[0] + half));
    peers.meet();
    const float* from[kMaxRanks] = {};
    for (int rank = 0; rank < mail.size; ++rank)
      from[rank] = reinterpret_cast<const float*>(mail.sources + rank * kMailboxBytes + half);
    receive(first, end, from);
  }
}

// Calls visit(row, column, index - first) for the elements [first, end) of rows of that width.
template <class Visit>
void for_each_element(size_t first, size_t end, int width, const Visit& visit) {
  size_t row = first / width;
  int column = static_cast<int>(first % width);
  for (size_t index = first; index < end; ++index) {
    visit(row, column, index - first);
    if (++column == width) column = 0, ++row;
  }
}

float term_at(const AllReduceArgs& args, size_t at) {
  return args.dtype == OutputType::f32 ? static_cast<const float*>(args.branch)[at]
                                       : to_float(static_cast<const Bf16*>(args.branch)[at]);
}

void put_sum(const AllReduceArgs& args, size_t at, float sum) {
  if (args.residual != nullptr) {
    args.residual[at] += sum;
    if (args.clears_branch) static_cast<float*>(args.branch)[at] = 0;
  } else if (args.dtype == OutputType::f32) {
    static_cast<float*>(args.branch)[at] = sum;
  } else {
    static_cast<Bf16*>(args.branch)[at] = to_bf16(sum);
  }
}

}  // namespace

void all_reduce(const AllReduceArgs& args, Workspace /*workspace*/, Threads& /*threads*/) {
  const size_t count = size_t{1} * args.num_tokens * args.width;
  const auto each = [&](size_t first, size_t end, const auto& visit) {
    for_each_element(first, end, args.width, [&](size_t row, int column, size_t index) {
      visit(row * args.stride + column, index);
    });
  };
  Communicator* peers = if_connected(args.peers);
  if (peers == nullptr)
    return each(0, count, [&](size_t at, size_t) { put_sum(args, at, term_at(args, at)); });
  exchange(
      *peers, count,
      [&](size_t first, size_t end, float* to) {
        each(first, end, [&](size_t at, size_t index) { to[index] = term_at(args, at); });
      },
      [&](size_t first, size_t end, const float* const* from) {
        each(first, end, [&](size_t at, size_t index) {
          float sum = from[0][index];
          for (int rank = 1; rank < peers->mail.size; ++rank) sum += from[rank][index];
          put_sum(args, at, sum);
        });
      });
}

// Every message has rows as wide as rank 0's, which are the widest.
void all_gather(const AllGatherArgs& args, Workspace /*workspace*/, Threads& /*threads*/) {
  const int widest = args.columns_of(0).count;
  const size_t count = size_t{1} * args.num_tokens * widest;
  const auto each = [&](int rank, size_t first, size_t end, const auto& visit) {
    const Slice columns = args.columns_of(rank);
    for_each_element(first, end, widest, [&](size_t row, int column, size_t index) {
      if (column < columns.count) visit(args.x[row * args.stride + columns.first + column], index);
    });
  };
  const auto receive = [&](size_t first, size_t end, const float* const* from) {
    for (int rank = 0; rank < args.shard.size; ++rank) {
      if (rank == args.shard.rank) continue;
      each(rank, first, end,
           [&](float& x, size_t index) { x = from != nullptr ? from[rank][index] : 0; });
    }
  };
  Communicator* peers = if_connected(args.peers);
  if (peers == nullptr) return receive(0, count, nullptr);
  exchange(
      *peers, count,
      [&](size_t first, size_t end, float* to) {
        each(args.shard.rank, first, end, [&](float x, size_t index) { to[index] = x; });
      },
      receive);
}

}  // namespace nybble::cpu
