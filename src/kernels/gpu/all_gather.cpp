// Gives each rank the others' columns. Every rank's columns are cut into pieces of one size, and a
// block exchanges the same piece of the same row with all of them.
#include <algorithm>

#include "kernels/gpu/kernels.h"
#include "kernels/gpu/mail_lane.h"

namespace nybble::gpu {
namespace {

struct GatherKernel {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kHeld = 4;  // a thread's loads that cross the bus together
  using Shared = NoShared;

  float* x;
  int stride;
  int own_rank;
  int starts[kMaxRanks + 1];  // of each rank's columns; the width after the last
  int piece_columns;
  int pieces_per_row;
  int first_piece;
  Mail mail;
  Turn turn;

  // Calls visit(rank, columns, count) for this block's piece of each rank's.
  template <class Visit>
  NYBBLE_DEVICE void for_each_rank(const Visit& visit) const {
    const int piece = first_piece + block_x();
    const int skipped = piece % pieces_per_row * piece_columns;
    float* row = row_of(x, piece / pieces_per_row, stride);
    NYBBLE_UNROLL
    for (int rank = 0; rank < kMaxRanks; ++rank) {
      const int count = min(piece_columns, starts[rank + 1] - starts[rank] - skipped);
      if (count > 0) visit(rank, row + starts[rank] + skipped, count);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const MailLane lane(mail);
    if (turn.sends && mail.size > 1) {
      const float* own = nullptr;
      int own_count = 0;
      for_each_rank([&](int rank, const float* columns, int count) {
        if (rank != own_rank) return;
        own = columns;
        own_count = count;
      });
      for (int at = thread_index(); at < own_count; at += kThreads) lane.send(at, own[at]);
      lane.post();
    }
    if (!turn.receives) return;
    lane.await();
    for_each_rank([&](int rank, float* columns, int count) {
      if (rank == own_rank) return;
      for (int first = thread_index(); first < count; first += kHeld * kThreads) {
        float values[kHeld] = {};
        NYBBLE_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          if (mail.size > 1 && first + i * kThreads < count)
            values[i] = lane.receive<float>(rank, first + i * kThreads);
        }
        NYBBLE_UNROLL
        for (int i = 0; i < kHeld; ++i) {
          if (first + i * kThreads < count) columns[first + i * kThreads] = values[i];
        }
      }
    });
  }
};

}  // namespace

// Pieces are as small as fills the lanes, down to one load for each thread.
void all_gather(const Stream& stream, const AllGatherArgs& args, Workspace /*workspace*/) {
  constexpr int kLaneFloats = kHalfLaneBytes / sizeof(float);
  Communicator* peers = if_connected(args.peers);
  const int lanes = lanes_of(peers);
  const int widest = args.columns_of(0).count;
  const int even = ceil_div(widest, std::max(lanes / args.num_tokens, 1));
  GatherKernel kernel{
      .x = args.x,
      .stride = args.stride,
      .own_rank = args.shard.rank,
      .piece_columns = std::min(round_up(even, GatherKernel::kThreads), kLaneFloats)};
  kernel.pieces_per_row = ceil_div(widest, kernel.piece_columns);
  for (int rank = 0; rank <= kMaxRanks; ++rank)
    kernel.starts[rank] = rank < args.shard.size ? args.columns_of(rank).first : args.width;

  const int pieces = args.num_tokens * kernel.pieces_per_row;
  for (; kernel.first_piece < pieces; kernel.first_piece += lanes) {
    launch_round(stream, peers, std::min(lanes, pieces - kernel.first_piece),
                 [&](const Mail& mail, Turn turn) {
                   kernel.mail = mail;
                   kernel.turn = turn;
                   return kernel;
                 });
  }
}

}  // namespace nybble::gpu
