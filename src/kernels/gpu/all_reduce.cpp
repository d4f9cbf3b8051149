// The sum of the ranks' branches, with the residual add and the norm after it. Terms travel in
// BF16, four to a word. A block has whole rows, and a thread the same columns in every pass.
#include <algorithm>

#include "base/error.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/mail_lane.h"
#include "kernels/gpu/rms_norm.h"

namespace nybble::gpu {
namespace {

constexpr int kSumThreads = 512;
constexpr int kHeldQuads = 3;  // a thread's loads that cross the bus together
constexpr int kLaneColumns = kHalfLaneBytes / sizeof(Bf16);
using SumShared = RowSquares<kSumThreads>;

NYBBLE_DEVICE uint64_t pack_quad(const Floats4& values) {
  return pack_bf16x2(values[0], values[1]) | uint64_t{pack_bf16x2(values[2], values[3])} << 32;
}

NYBBLE_DEVICE void add_quad(Floats4& sums, uint64_t word) {
  const auto low = static_cast<uint32_t>(word);
  const auto high = static_cast<uint32_t>(word >> 32);
  sums = {{sums[0] + low_bf16(low), sums[1] + high_bf16(low), sums[2] + low_bf16(high),
           sums[3] + high_bf16(high)}};
}

// One row of the arguments.
struct SumRow {
  const AllReduceArgs& args;
  int row;

  NYBBLE_DEVICE int quads() const { return args.width / 4; }
  template <class T>
  NYBBLE_DEVICE T* at(T* matrix, int quad) const {
    return row_of(matrix, row, args.stride) + 4 * quad;
  }

  NYBBLE_DEVICE uint64_t own_term(int quad) const {
    if (args.dtype == OutputType::bf16)
      return load<uint64_t>(at(static_cast<Bf16*>(args.branch), quad));
    return pack_quad(load<Floats4>(at(static_cast<float*>(args.branch), quad)));
  }

  // Returns the squares of the new residual.
  NYBBLE_DEVICE float put(int quad, Floats4 sums) const {
    auto* wide = static_cast<float*>(args.branch);
    if (args.residual == nullptr) {
      if (args.dtype == OutputType::f32) store(at(wide, quad), sums);
      if (args.dtype == OutputType::bf16)
        store(at(static_cast<Bf16*>(args.branch), quad), pack_quad(sums));
      return 0;
    }
    const auto before = load<Floats4>(at(args.residual, quad));
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      sums[i] += before[i];
      squares += sums[i] * sums[i];
    }
    store(at(args.residual, quad), sums);
    if (args.clears_branch) store(at(wide, quad), Floats4{});
    return squares;
  }

  // term_of(index, quad) is a word of one of the `terms` rows that are added.
  template <class TermOf>
  NYBBLE_DEVICE void finish(int terms, const TermOf& term_of, SumShared& shared) const {
    float squares = 0;
    for (int first = thread_index(); first < quads(); first += kHeldQuads * kSumThreads) {
      Floats4 sums[kHeldQuads] = {};
      for (int term = 0; term < terms; ++term) {
        uint64_t words[kHeldQuads] = {};
        NYBBLE_UNROLL
        for (int i = 0; i < kHeldQuads; ++i) {
          if (first + i * kSumThreads < quads()) words[i] = term_of(term, first + i * kSumThreads);
        }
        NYBBLE_UNROLL
        for (int i = 0; i < kHeldQuads; ++i) add_quad(sums[i], words[i]);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kHeldQuads; ++i) {
        if (first + i * kSumThreads < quads()) squares += put(first + i * kSumThreads, sums[i]);
      }
    }
    if (args.norm.out == nullptr) return;

    shared.add(squares);
    block_sync();
    const float scale = shared.scale(args.norm);
    for (int quad = thread_index(); quad < quads(); quad += kSumThreads) {
      store(at(args.norm.out, quad), normed_quad(load<Floats4>(at(args.residual, quad)), scale,
                                                 load<Floats4>(args.norm.weight + 4 * quad)));
    }
    block_sync();  // The next row has the same shared memory.
  }
};

// Block b has the rows first_row + b, first_row + b + blocks and so on, below end_row.
struct OneShotKernel {
  static constexpr int kThreads = kSumThreads;
  static constexpr int kBlocksPerSm = 2;
  using Shared = SumShared;

  AllReduceArgs args;
  Mail mail;
  Turn turn;
  int first_row;
  int end_row;
  int blocks;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const MailLane lane(mail);
    const int quads = args.width / 4;
    if (turn.sends && mail.size > 1) {
      for (int row = first_row + block_x(), base = 0; row < end_row; row += blocks, base += quads) {
        for (int quad = thread_index(); quad < quads; quad += kThreads)
          lane.send(base + quad, SumRow{args, row}.own_term(quad));
      }
      lane.post();
    }
    if (!turn.receives) return;
    lane.await();
    for (int row = first_row + block_x(), base = 0; row < end_row; row += blocks, base += quads) {
      const SumRow sum{args, row};
      const auto term_of = [&](int rank, int quad) {
        return rank == mail.rank ? sum.own_term(quad) : lane.receive<uint64_t>(rank, base + quad);
      };
      sum.finish(mail.size, term_of, shared);
    }
  }
};

// Rounds the rows for the library, or takes its sums. It has a block for each row.
struct MessageKernel {
  static constexpr int kThreads = kSumThreads;
  static constexpr int kBlocksPerSm = 2;
  using Shared = SumShared;

  AllReduceArgs args;
  uint64_t* message;
  bool is_summed;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const SumRow sum{args, block_x()};
    uint64_t* words = row_of(message, block_x(), sum.quads());
    if (is_summed)
      return sum.finish(
          1, [&](int /*term*/, int quad) { return words[quad]; }, shared);
    for (int quad = thread_index(); quad < sum.quads(); quad += kThreads)
      words[quad] = sum.own_term(quad);
  }
};

// Those columns, which fit a lane, in as many rounds as the rows take.
void sum_columns(const Stream& stream, AllReduceArgs args, int first, int count) {
  Communicator* peers = if_connected(args.peers);
  const size_t element_bytes = args.dtype == OutputType::f32 ? sizeof(float) : sizeof(Bf16);
  args.branch = static_cast<std::byte*>(args.branch) + first * element_bytes;
  if (args.residual != nullptr) args.residual += first;
  args.width = count;
  const int round_rows = lanes_of(peers) * (kLaneColumns / count);
  for (int row = 0; row < args.num_tokens; row += round_rows) {
    const int end = std::min(args.num_tokens, row + round_rows);
    const int blocks = std::min(end - row, lanes_of(peers));
    launch_round(stream, peers, blocks, [&](const Mail& mail, Turn turn) {
      return OneShotKernel{args, mail, turn, row, end, blocks};
    });
  }
}

}  // namespace

void all_reduce_one_shot(const Stream& stream, const AllReduceArgs& args, Workspace /*workspace*/) {
  for (int first = 0; first < args.width; first += kLaneColumns)
    sum_columns(stream, args, first, std::min(kLaneColumns, args.width - first));
}

// The library would wait for ever and name nobody, so a round with no rows goes first.
void all_reduce_library(const Stream& stream, const AllReduceArgs& args, Workspace workspace) {
  auto* message = static_cast<uint64_t*>(workspace.data);
  launch(stream, {args.num_tokens}, MessageKernel{args, message, false});
  if (Communicator* peers = if_connected(args.peers)) {
    if (!peers->library_sum) fail("all_reduce_nccl has no library to call");
    launch_round(stream, peers, 1, [&](const Mail& mail, Turn turn) {
      return OneShotKernel{args, mail, turn, 0, 0, 1};
    });
    peers->library_sum(message, size_t{1} * args.num_tokens * args.width);
  }
  launch(stream, {args.num_tokens}, MessageKernel{args, message, true});
}

}  // namespace nybble::gpu
