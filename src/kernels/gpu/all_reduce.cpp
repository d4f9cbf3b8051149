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
using Held = Floats4[kHeldQuads];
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

  // Of a thread's quads from `first` on. They are zeros if the matrix is null.
  NYBBLE_DEVICE void fetch(const float* values, int first, Held& into) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeldQuads; ++i) {
      const int quad = first + i * kSumThreads;
      into[i] = values != nullptr && quad < quads() ? load<Floats4>(values + 4 * quad) : Floats4{};
    }
  }

  NYBBLE_DEVICE void put(int quad, const Floats4& sums) const {
    auto* wide = static_cast<float*>(args.branch);
    if (args.residual != nullptr) {
      store(at(args.residual, quad), sums);
      if (args.clears_branch) store(at(wide, quad), Floats4{});
    } else if (args.dtype == OutputType::f32) {
      store(at(wide, quad), sums);
    } else {
      store(at(static_cast<Bf16*>(args.branch), quad), pack_quad(sums));
    }
  }

  // Writes those quads, and returns their squares. The residual is added last.
  template <class TermOf>
  NYBBLE_DEVICE float add(int first, int terms, const TermOf& term_of, Held& results) const {
    fetch(args.residual != nullptr ? at(args.residual, 0) : nullptr, first, results);
    Held sums = {};
    for (int term = 0; term < terms; term += 2) {
      uint64_t words[2 * kHeldQuads] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kHeldQuads; ++i) {
        const int quad = first + i % kHeldQuads * kSumThreads;
        if (quad < quads() && term + i / kHeldQuads < terms)
          words[i] = term_of(term + i / kHeldQuads, quad);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kHeldQuads; ++i) add_quad(sums[i % kHeldQuads], words[i]);
    }
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeldQuads; ++i) {
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        results[i][j] += sums[i][j];
        squares += results[i][j] * results[i][j];
      }
      if (first + i * kSumThreads < quads()) put(first + i * kSumThreads, results[i]);
    }
    return squares;
  }

  // term_of(index, quad) is a word of one of the `terms` rows that are added. The first columns are
  // added last, and so are still in registers for the norm, whose `weights` the caller has fetched.
  template <class TermOf>
  NYBBLE_DEVICE void finish(int terms, const TermOf& term_of, const Held& weights,
                            SumShared& shared) const {
    constexpr int kRoundQuads = kHeldQuads * kSumThreads;
    float squares = 0;
    Held results = {};
    for (int round = (quads() - 1) / kRoundQuads; round >= 0; --round)
      squares += add(round * kRoundQuads + thread_index(), terms, term_of, results);
    if (args.norm.out == nullptr) return;

    shared.add(squares);
    block_sync();
    const float scale = shared.scale(args.norm);
    NYBBLE_UNROLL
    for (int i = 0; i < kHeldQuads; ++i) {
      const int quad = thread_index() + i * kSumThreads;
      if (quad < quads())
        store(at(args.norm.out, quad), normed_quad(results[i], scale, weights[i]));
    }
    for (int quad = kRoundQuads + thread_index(); quad < quads(); quad += kSumThreads) {
      store(at(args.norm.out, quad), normed_quad(load<Floats4>(at(args.residual, quad)), scale,
                                                 load<Floats4>(args.norm.weight + 4 * quad)));
    }
    block_sync();  // The next row has the same shared memory.
  }
};

NYBBLE_DEVICE void fetch_norm_weights(const AllReduceArgs& args, Held& weights) {
  SumRow{args, 0}.fetch(args.norm.out != nullptr ? args.norm.weight : nullptr, thread_index(),
                        weights);
}

// Block b has the rows first_row + b, first_row + b + blocks and so on, below end_row.
struct OneShotKernel {
  static constexpr int kThreads = kSumThreads;
  using Shared = SumShared;

  AllReduceArgs args;
  Mail mail;
  Turn turn;
  int first_row;
  int end_row;
  int blocks;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    Held weights;
    fetch_norm_weights(args, weights);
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
      sum.finish(mail.size, term_of, weights, shared);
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
    Held weights;
    fetch_norm_weights(args, weights);
    pdl_wait();
    const SumRow sum{args, block_x()};
    uint64_t* words = row_of(message, block_x(), sum.quads());
    if (is_summed)
      return sum.finish(
          1, [&](int /*term*/, int quad) { return words[quad]; }, weights, shared);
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
