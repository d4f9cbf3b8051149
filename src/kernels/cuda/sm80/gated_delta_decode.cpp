// The whole Gated DeltaNet mixer for one new token per sequence.
//
// A token's update of the state is deferred, so only every fourth step writes the state, and that
// write does not wait for the projections. The state lies in shared memory. With so few registers,
// a block fits beside linear_vector and fetches its state while that still runs.
#include "kernels/cuda/sm80/instructions.h"
#include "kernels/cuda/sm80/kernels.h"
#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu {
namespace {

// A block per sequence and value head. A warp has 16 key indices of the state, and a lane 4 value
// indices of those, which no other thread touches.
struct DeltaDecodeKernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * 32;
  [[maybe_unused]] static constexpr int kMaxRegisters = 64;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  static constexpr int kKeys = kDeltaHeadDim / kWarps;
  static constexpr int kConvThreads = 3 * kDeltaHeadDim / 2;  // two channels each
  static constexpr int kLastWarp = kWarps - 1;                // has the gates and the output
  struct Shared {
    Floats4 state[kWarps][kKeys][32];  // Rows 0 and 1 later hold a warp's part of S^T k and S^T q.
    DeferredUpdates deferred;
    Floats4 qkv[3][32];  // before q and k are normalized
  };

  GatedDeltaArgs args;
  int lead;  // blocks to the one whose state it prefetches, or 0
  bool rehearses;

  NYBBLE_DEVICE static int warp() { return thread_index() / 32; }
  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }

  NYBBLE_DEVICE static float dot(const Floats4& a, const Floats4& b) {
    return lane_sum<32>(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]);
  }

  // `stored` is this thread's first vector.
  NYBBLE_DEVICE static void fetch(Shared& shared, const Floats4* stored,
                                  const DeferredUpdates& deferred) {
    for (int i = thread_index(); i < int{sizeof deferred / sizeof(Words4)}; i += kThreads) {
      copy_async(reinterpret_cast<Words4*>(&shared.deferred) + i,
                 reinterpret_cast<const Words4*>(&deferred) + i);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) copy_async(&shared.state[warp()][i][lane()], stored + 32 * i);
    commit_copies();
  }

  // Applies the deferred updates in shared memory, and also to `stored` unless that is null.
  NYBBLE_DEVICE static void catch_up(Shared& shared, int count, bool is_new, Floats4* stored) {
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < kKeys; first += 4) {
      Floats4 rows[4] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < 4 && !is_new; ++i) rows[i] = shared.state[warp()][first + i][lane()];
      apply_deferred(rows, shared.deferred, count, warp() * kKeys + first, 4 * lane());
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        shared.state[warp()][first + i][lane()] = rows[i];
        if (stored != nullptr) stored[32 * (first + i)] = rows[i];
      }
    }
  }

  NYBBLE_DEVICE static void multiply(Shared& shared, bool is_real) {
    Floats4 state_k{};
    Floats4 state_q{};
    NYBBLE_UNROLL
    for (int quad = 0; quad < kKeys / 4; ++quad) {
      const Floats4 q = shared.qkv[0][warp() * kKeys / 4 + quad];
      const Floats4 k = shared.qkv[1][warp() * kKeys / 4 + quad];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats4 row = shared.state[warp()][4 * quad + i][lane()];
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) {
          state_k[j] += row[j] * k[i];
          state_q[j] += row[j] * q[i];
        }
      }
    }
    if (!is_real) return;
    shared.state[warp()][0][lane()] = state_k;
    shared.state[warp()][1][lane()] = state_q;
  }

  struct Update {
    float decay;
    Floats4 delta;   // with k's normalization
    Floats4 output;  // before the norm
  };

  NYBBLE_DEVICE static Update update_of(const Shared& shared, float decay, float beta) {
    const Floats4 q = shared.qkv[0][lane()];
    const Floats4 k = shared.qkv[1][lane()];
    const Floats4 v = shared.qkv[2][lane()];
    Floats4 state_k{};
    Floats4 state_q{};
    NYBBLE_UNROLL
    for (const auto& rows : shared.state) {
      const Floats4 parts[2] = {rows[0][lane()], rows[1][lane()]};
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_k[j] += parts[0][j];
        state_q[j] += parts[1][j];
      }
    }
    const float q_scale = inverse_sqrt(dot(q, q) + kL2Epsilon) * kQueryScale;
    const float k_scale = inverse_sqrt(dot(k, k) + kL2Epsilon);
    const float overlap = dot(q, k);
    Update update{decay};
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      update.delta[j] = beta * (v[j] - decay * k_scale * state_k[j]) * k_scale;
      update.output[j] = (decay * state_q[j] + overlap * update.delta[j]) * q_scale;
    }
    return update;
  }

  // What a thread knows before the projections end.
  struct Prepared {
    SequenceSpan sequence;
    ChannelPair pair;
    HeadGates gates;
    Floats4 norm_weight;
    int place;  // of this token among the deferred updates
  };

  NYBBLE_DEVICE Prepared prepare(Shared& shared) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int head = block_x();
    const bool is_new = sequence.context_len == 0;
    auto* stored =
        reinterpret_cast<Floats4*>(head_state(args, sequence, head)) + warp() * kKeys * 32 + lane();
    if (!is_new) fetch(shared, stored, head_deferred(args, sequence.state_index, head));
    if (lead > 0) prefetch_later_state<kThreads>(args, lead);
    ChannelPair pair{};
    if (thread_index() < kConvThreads) pair = ChannelPair::fetch(args, sequence, head);
    const HeadGates gates(args, head);
    const auto norm_weight = load<Floats4>(args.norm_weight + 4 * lane());
    await_copies<0>();
    block_sync();

    // The heads take turns, so that every step writes about as much.
    const int count = is_new ? 0 : shared.deferred.count;
    const bool writes = is_new || count == kMaxDeferred ||
                        (count > 0 && (sequence.context_len + head) % kMaxDeferred == 0);
    if (is_new || count > 0) catch_up(shared, count, is_new, writes ? stored : nullptr);
    return {sequence, pair, gates, norm_weight, writes ? 0 : count};
  }

  // Unless it `is_real`, this runs on zeros and touches no device memory.
  NYBBLE_DEVICE void take_token(Shared& shared, const Prepared& known, bool is_real) const {
    const SequenceSpan& sequence = known.sequence;
    const Bf16* input = row_of(args.qkvz, sequence.first_token, args.stride);
    const int column = block_x() * kDeltaHeadDim + 4 * lane();
    Words2 z{};
    DeltaGates gates{};
    if (thread_index() < kConvThreads) {
      ChannelPair pair = known.pair;
      const auto newest = is_real ? load<uint32_t>(input + pair.channel) : 0;
      store(reinterpret_cast<float*>(shared.qkv) + 2 * thread_index(), pair.convolve(newest));
      // Heads that share a key head write the same bits here.
      if (is_real) store(ring_row(args, sequence, sequence.context_len) + pair.channel, newest);
    } else if (warp() == kLastWarp) {
      const float* ab = row_of(args.ab, sequence.first_token, args.ab_stride) + block_x();
      if (is_real) z = load<Words2>(input + args.shape.channels() + column);
      gates = known.gates.of(is_real ? ab[0] : 0, is_real ? ab[args.shape.value_heads] : 0);
    }
    block_sync();
    multiply(shared, is_real);
    block_sync();
    if (warp() != kLastWarp) return;

    const Update update = update_of(shared, expf(gates.log_decay), gates.beta);
    const float scale =
        inverse_sqrt(dot(update.output, update.output) / kDeltaHeadDim + args.epsilon);
    Words2 result = gate_quad(args.shape, update.output, scale, known.norm_weight, z);
    compute_now(result[0]);
    compute_now(result[1]);
    if (!is_real) return;
    store(row_of(args.out, sequence.first_token, args.out_stride) + column, result);
    DeferredUpdates& deferred = head_deferred(args, sequence.state_index, block_x());
    store(deferred.keys[known.place] + 4 * lane(), shared.qkv[1][lane()]);
    store(deferred.deltas[known.place] + 4 * lane(), update.delta);
    if (lane() != 0) return;
    deferred.decays[known.place] = update.decay;
    deferred.count = known.place + 1;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Prepared known = prepare(shared);
    NYBBLE_UNROLL_BY(1)
    for (int is_real = rehearses ? 0 : 1;; is_real = 1) {
      compute_now(is_real);
      if (is_real != 0) pinned_wait();
      take_token(shared, known, is_real != 0);
      if (is_real != 0) return;
      block_sync();
    }
  }
};

}  // namespace

void gated_delta_decode(const Stream& stream, const GatedDeltaArgs& args, Workspace /*workspace*/) {
  // One block on each SM can start early. If that is all of them, they rehearse on zeros, which
  // brings the code into the instruction cache: a miss would queue behind the next kernel's
  // weights. If there are a few more, those find their states in L2.
  const int early = stream.starts_early() ? stream.num_sms : 0;
  const int blocks = args.shape.value_heads * args.batch.count;
  launch(stream, {args.shape.value_heads, args.batch.count},
         DeltaDecodeKernel{args, blocks <= 3 * early ? early : 0, blocks <= early});
}

}  // namespace nybble::gpu
