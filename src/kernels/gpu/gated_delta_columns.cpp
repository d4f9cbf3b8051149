// The recurrent delta rule for a few dozen tokens, with a head spread over several SMs.
#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu {
namespace {

// The state's columns do not depend on each other, so a block keeps a half or a quarter of one
// head's in registers. Eight lanes hold two whole columns, and a token needs shuffles and no
// barrier. All threads convolve a tile of tokens, and those that have columns then walk through it.
struct ColumnsKernel {
  static constexpr int kThreads = 256;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  static constexpr int kGroups = kThreads / 32;
  static constexpr int kRun = 4;  // tokens that a group of 32 threads convolves, at most
  static constexpr int kTile = kGroups * kRun;
  static constexpr int kKeyLanes = 8;
  static constexpr int kKeys = kDeltaHeadDim / kKeyLanes;
  static constexpr int kPairs = 5;  // of channels that a thread convolves: two of q, two of k, a v
  struct Shared {
    Floats4 qk[kTile][2][kDeltaHeadDim / 4];  // before they are normalized
    Floats2 values[kTile][32];
    Floats4 scales[kTile];  // of q and of k, and q . k
    Floats2 gates[kTile];   // decay and beta
  };
  using State = Floats2[kKeys];
  using Keys = Floats4[kKeys / 4];

  GatedDeltaArgs args;
  int part_bits;  // a head has 2^this blocks
  Divisor heads_per_key = Divisor(args.shape.value_heads / args.shape.key_heads);

  NYBBLE_DEVICE static int lane() { return thread_index() % 32; }
  NYBBLE_DEVICE static int own_pair() { return thread_index() / 32 * 4 + lane() % 4; }
  // A lane's keys come in fours, 32 apart.
  NYBBLE_DEVICE static int first_key() { return lane() / 4 * 4; }
  NYBBLE_DEVICE int head() const { return block_x() >> part_bits; }
  NYBBLE_DEVICE int columns() const { return kDeltaHeadDim >> part_bits; }
  NYBBLE_DEVICE int column_of(int pair) const {
    return (block_x() * columns() + (2 * pair & (columns() - 1))) % kDeltaHeadDim;
  }

  // Calls visit(a row of `state`, where that slot stores it) for each.
  template <class Visit>
  NYBBLE_DEVICE void for_rows(State& state, int slot, Visit&& visit) const {
    float* first =
        head_state(args, slot, head()) + first_key() * kDeltaHeadDim + column_of(own_pair());
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) visit(state[i], first + (i / 4 * 32 + i % 4) * kDeltaHeadDim);
  }

  NYBBLE_DEVICE static void fetch_keys(const void* row, Keys& keys) {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 4; ++i)
      keys[i] = load<Floats4>(static_cast<const float*>(row) + 32 * i + first_key());
  }

  NYBBLE_DEVICE static void update(State& state, float decay, const Keys& k, const Floats2& delta) {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; i += 4) update_quad(state + i, decay, k[i / 4], delta);
  }

  // S^T x, in this thread's columns.
  NYBBLE_DEVICE static Floats2 read(const State& state, const Keys& x) {
    Floats4 parts{};
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; i += 4) read_quad(state + i, x[i / 4], parts);
    Floats2 sums{{parts[0] + parts[2], parts[1] + parts[3]}};
    NYBBLE_UNROLL
    for (int i = 0; i < 6; ++i) sums[i % 2] += shuffle_xor(sums[i % 2], 4 << i / 2);
    return sums;
  }

  NYBBLE_DEVICE int channel_of(int pair) const {
    const DeltaShape& shape = args.shape;
    if (pair == kPairs - 1)
      return shape.value_column() + head() * kDeltaHeadDim + column_of(lane());
    const int key_head = heads_per_key.divide(head());
    return pair / 2 * shape.key_column() + key_head * kDeltaHeadDim + pair % 2 * 64 + 2 * lane();
  }

  // Fills `shared` with `count` of the sequence's tokens, from `first` on. A run that reaches past
  // them repeats the last input.
  NYBBLE_DEVICE void convolve(Shared& shared, const SequenceSpan& sequence, int first,
                              int count) const {
    const int run = ceil_div(count, kGroups);
    const int begin = thread_index() / 32 * run;
    const Bf16* past[kConvWidth];
    NYBBLE_UNROLL
    for (int age = 1; age < kConvWidth; ++age)
      past[age] = conv_input(args, sequence, first + min(begin, count) - age);
    const Bf16* rows = row_of(args.qkvz, sequence.first_token + first, args.stride);
    ChannelPair pairs[kPairs];
    uint32_t inputs[kPairs][kRun];
    NYBBLE_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      pairs[p] = ChannelPair::at(args, channel_of(p), [&](int age) { return past[age]; });
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        inputs[p][i] =
            load<uint32_t>(row_of(rows, min(begin + i, count - 1), args.stride) + pairs[p].channel);
      }
    }
    if (const int t = kThreads - 1 - thread_index(); t < count) {
      const DeltaGates gates = delta_gates(args, sequence.first_token + first + t, head());
      shared.gates[t] = {{expf(gates.log_decay), gates.beta}};
    }

    NYBBLE_UNROLL_BY(1)
    for (int t = begin; t < begin + run; ++t) {
      Floats2 sums[kPairs];
      NYBBLE_UNROLL
      for (int p = 0; p < kPairs; ++p) {
        sums[p] = pairs[p].convolve(inputs[p][0]);
        NYBBLE_UNROLL
        for (int i = 1; i < kRun; ++i) inputs[p][i - 1] = inputs[p][i];
        store(p + 1 < kPairs ? reinterpret_cast<Floats2*>(shared.qk[t]) + 32 * p + lane()
                             : shared.values[t] + lane(),
              sums[p]);
      }
      const auto dot = [&](const Floats2* a, const Floats2* b) {
        return lane_sum<32>(a[0][0] * b[0][0] + a[0][1] * b[0][1] + a[1][0] * b[1][0] +
                            a[1][1] * b[1][1]);
      };
      const Floats4 scales{{inverse_sqrt(dot(sums, sums) + kL2Epsilon) * kQueryScale,
                            inverse_sqrt(dot(sums + 2, sums + 2) + kL2Epsilon),
                            dot(sums, sums + 2)}};
      if (lane() == 0) shared.scales[t] = scales;
    }
  }

  // Through tokens [begin, end) of the tile, whose first has `row`. Both products are of the state
  // before the token, so one runs while the other's shuffles do.
  NYBBLE_DEVICE void recur(const Shared& shared, State& state, int row, int begin, int end) const {
    Bf16* out = row_of(args.out, row + begin, args.out_stride) + head() * kDeltaHeadDim +
                column_of(own_pair());
    NYBBLE_UNROLL_BY(2)
    for (int t = begin; t < end; ++t, out += args.out_stride) {
      Keys k;
      Keys q;
      fetch_keys(shared.qk[t][1], k);
      fetch_keys(shared.qk[t][0], q);
      const Floats2 value = shared.values[t][own_pair()];
      const Floats4 scales = shared.scales[t];
      const Floats2 gates = shared.gates[t];
      const Floats2 state_k = read(state, k);
      const Floats2 state_q = read(state, q);
      Floats2 delta;
      Floats2 output;
      NYBBLE_UNROLL
      for (int j = 0; j < 2; ++j) {
        delta[j] = gates[1] * scales[1] * (value[j] - gates[0] * scales[1] * state_k[j]);
        output[j] = (gates[0] * state_q[j] + scales[2] * delta[j]) * scales[0];
      }
      update(state, gates[0], k, delta);
      const uint32_t pair = pack_bf16x2(output[0], output[1]);
      if (first_key() == 0) store(out, pair);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    // With the shuffle, the compiler knows that a wave does not part here.
    const bool has_columns = 2 * shuffle(own_pair(), 0) < columns();
    const DeferredUpdates& deferred = head_deferred(args, sequence.state_index, head());
    State state = {};
    int num_deferred = 0;
    if (has_columns && sequence.context_len > 0) {
      num_deferred = deferred.count;
      for_rows(state, sequence.state_index,
               [](Floats2& row, const float* stored) { row = load<Floats2>(stored); });
    }
    const int saved = block_y() + 1 == args.batch.count ? args.snapshot.tokens : 0;
    pdl_wait();

    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < sequence.query_len; first += kTile) {
      const int count = min(kTile, sequence.query_len - first);
      if (first > 0) block_sync();
      convolve(shared, sequence, first, count);
      block_sync();
      NYBBLE_UNROLL_BY(1)
      for (int t = 0; t < num_deferred; ++t) {
        Keys k;
        fetch_keys(deferred.keys[t], k);
        update(state, deferred.decays[t], k,
               load<Floats2>(deferred.deltas[t] + column_of(own_pair())));
      }
      num_deferred = 0;
      NYBBLE_UNROLL_BY(1)
      for (int t = 0, end = 0; has_columns && t < count; t = end) {
        end = first + t < saved ? min(saved - first, count) : count;
        recur(shared, state, sequence.first_token + first, t, end);
        if (first + end != saved && first + end != sequence.query_len) continue;
        for_rows(state, first + end == saved ? args.snapshot.state_index : sequence.state_index,
                 [](const Floats2& row, float* stored) { store(stored, row); });
      }
    }
  }
};

}  // namespace

void recur_by_columns(const Stream& stream, const GatedDeltaArgs& args) {
  const int heads = args.shape.value_heads;
  const int part_bits = 4 * heads * args.batch.count <= stream.num_sms ? 2 : 1;
  launch(stream, {heads << part_bits, args.batch.count}, ColumnsKernel{args, part_bits});
  finish_chunks(stream, args);
}

}  // namespace nybble::gpu
