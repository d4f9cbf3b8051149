// The Gated DeltaNet mixer for tokens that may be rejected. The state is read once and written
// once, as in an ordinary decode step, however many tokens there are.
#include "kernels/gpu/gated_delta.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

constexpr int kParts = 2;  // of a head's columns

// One block of a grid must wait. The others of a graph's padding make room at once.
NYBBLE_DEVICE void leave_padding() {
  if (block_x() == 0 && block_y() == 0) pdl_wait();
}

// The state's columns do not depend on each other, so a block has half of one head's in registers.
// Eight neighbouring lanes hold two whole ones, and the recurrence needs shuffles and no barrier.
// With so few registers, it fits beside linear_vector and commits while that still runs.
struct VerifyKernel {
  static constexpr int kThreads = 256;
  [[maybe_unused]] static constexpr int kMaxRegisters = 64;
  static constexpr int kRows = kMaxDrafts + 1;
  static constexpr int kColumns = kDeltaHeadDim / kParts;
  static constexpr int kKeyLanes = 8;
  static constexpr int kKeys = kDeltaHeadDim / kKeyLanes;
  static constexpr int kConvThreads = 3 * kDeltaHeadDim / 2;  // two channels each
  static constexpr int kConvRows = 8;                         // that are fetched at once
  struct Shared {
    // At first, the accepted tokens' keys lie in the place of k, and their deltas in that of v.
    Floats4 qkv[kRows][3][32];  // before q and k are normalized
    Floats2 squares[kRows][3];  // of each half of q, k and v
    Floats2 gates[kRows];       // decay and beta
    VerifiedSpan sequence;      // for which the registers have no room
    union {
      Floats4 half[kDeltaHeadDim / 2][kColumns / 4];  // of the state's keys: see half_at
      Floats2 results[2 * kRows / kKeyLanes][kThreads];
    };
  };
  using State = Floats2[kKeys];

  GatedDeltaVerifyArgs args;
  float* outputs;  // [token, head, kDeltaHeadDim], before the gated norm

  NYBBLE_DEVICE static int head() { return block_x() / kParts; }
  NYBBLE_DEVICE static int column() {
    return block_x() % kParts * kColumns + thread_index() / kKeyLanes * 2;
  }
  NYBBLE_DEVICE static Floats2 own_pair(const void* row) {
    return load<Floats2>(static_cast<const float*>(row) + column());
  }
  // A lane's keys come in fours, 32 apart, so that eight lanes read 32 adjacent floats.
  NYBBLE_DEVICE static int key_quad(int i) {
    return i / 4 * kKeyLanes + thread_index() % kKeyLanes;
  }
  // Columns are swizzled, so that rows four apart lie in different banks.
  NYBBLE_DEVICE static float* half_at(Shared& shared, int key, int own_column) {
    return reinterpret_cast<float*>(shared.half[key]) + (own_column ^ key / 4 % kKeyLanes * 8);
  }
  NYBBLE_DEVICE static void take_half(Shared& shared, Floats2* into) {
    uint32_t thread = thread_index();
    compute_now(thread);  // So the address does not wait in registers for the second half.
    const float* first = half_at(shared, thread % kKeyLanes * 4, thread / kKeyLanes * 2);
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys / 2; ++i)
      into[i] = load<Floats2>(first + (i / 4 * kKeyLanes * 4 + i % 4) * kColumns);
  }

  NYBBLE_DEVICE static void update(State& state, float decay, const Floats4* key,
                                   const Floats2& delta) {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; i += 4) update_quad(state + i, decay, key[key_quad(i)], delta);
  }

  // S^T x, in this thread's columns.
  NYBBLE_DEVICE static Floats2 read(const State& state, const Floats4* x) {
    Floats4 sums{};
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; i += 4) read_quad(state + i, x[key_quad(i)], sums);
    return {{lane_sum<kKeyLanes>(sums[0] + sums[2]), lane_sum<kKeyLanes>(sums[1] + sums[3])}};
  }

  NYBBLE_DEVICE static float inverse_length(const Floats2& squares) {
    return inverse_sqrt(squares[0] + squares[1] + kL2Epsilon);
  }

  NYBBLE_DEVICE float* replay_row(int row) const {
    return row_of(args.updates, row, DeltaReplayRow{args.layer.shape}.width());
  }
  NYBBLE_DEVICE Bf16* logged_input(int row) const {
    return row_of(args.inputs, row, args.layer.shape.channels());
  }

  // Brings the state up to date with the deferred updates and the accepted tokens. For that a
  // thread has four columns of four keys in each half, so that it moves in whole cache lines. The
  // later half ends up in `state`, and the earlier in shared memory.
  NYBBLE_DEVICE void commit(Shared& shared, const VerifiedSpan& sequence, State& state) const {
    constexpr int kHalf = kDeltaHeadDim / 2;
    const int key = thread_index() / (kColumns / 4) * 4;
    const int own_column = thread_index() % (kColumns / 4) * 4;
    const int first = block_x() % kParts * kColumns + own_column;
    float* stored =
        head_state(args.layer, sequence.state_index, head()) + key * kDeltaHeadDim + first;
    const auto stored_row = [&](int i) { return stored + (i / 4 * kHalf + i % 4) * kDeltaHeadDim; };
    const DeferredUpdates& deferred = head_deferred(args.layer, sequence.state_index, head());
    Floats4 rows[8] = {};
    int num_deferred = 0;
    if (sequence.context_len > sequence.accepted) {
      num_deferred = deferred.count;
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) rows[i] = load<Floats4>(stored_row(i));
    }
    const DeltaReplayRow columns{args.layer.shape};
    NYBBLE_UNROLL_BY(1)
    for (int t = thread_index() / 32; t < sequence.accepted; t += kThreads / 32) {
      const int lane = thread_index() % 32;
      const float* replayed = replay_row(sequence.accepted_row + t);
      shared.qkv[t][1][lane] = load<Floats4>(replayed + columns.key(head()) + lane * 4);
      shared.qkv[t][2][lane] = load<Floats4>(replayed + columns.delta(head()) + lane * 4);
      if (lane == 0) shared.gates[t][0] = replayed[columns.decay(head())];
    }
    const auto apply = [&](float decay, const void* keys, const void* deltas) {
      const auto delta = load<Floats4>(static_cast<const float*>(deltas) + first);
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i)
        update_quad(rows + 4 * i, decay,
                    load<Floats4>(static_cast<const float*>(keys) + i * kHalf + key), delta);
    };
    NYBBLE_UNROLL_BY(1)
    for (int t = 0; t < num_deferred; ++t)
      apply(deferred.decays[t], deferred.keys[t], deferred.deltas[t]);
    block_sync();
    NYBBLE_UNROLL_BY(1)
    for (int t = 0; t < sequence.accepted; ++t)
      apply(shared.gates[t][0], shared.qkv[t][1], shared.qkv[t][2]);
    if (sequence.accepted + num_deferred > 0) {
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) store(stored_row(i), rows[i]);
    }

    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) store(half_at(shared, key + i, own_column), rows[4 + i]);
    block_sync();
    take_half(shared, state + kKeys / 2);
    block_sync();
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) store(half_at(shared, key + i, own_column), rows[i]);
  }

  // The accepted tokens' inputs are still in the replay buffer.
  NYBBLE_DEVICE ChannelPair fetch_past(const VerifiedSpan& sequence) const {
    const int channel = conv_channel(args.layer.shape, head());
    return ChannelPair::at(args.layer, channel, [&](int age) -> const Bf16* {
      if (age > sequence.context_len) return nullptr;
      return age <= sequence.accepted
                 ? logged_input(sequence.accepted_row + sequence.accepted - age)
                 : ring_row(args.layer, sequence.state_index, sequence.context_len - age);
    });
  }

  // Blocks that share a key head write the same bits to conv_state and the replay buffer, in rows
  // that none of them reads.
  NYBBLE_DEVICE void convolve(Shared& shared, const VerifiedSpan& sequence,
                              ChannelPair& pair) const {
    const GatedDeltaArgs& layer = args.layer;
    NYBBLE_UNROLL
    for (int age = 1; age < kConvWidth; ++age) {
      if (age > sequence.accepted) break;
      store(ring_row(layer, sequence.state_index, sequence.context_len - age) + pair.channel,
            pair.window[kConvWidth - age]);
    }
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < sequence.query_len; first += kConvRows) {
      uint32_t rows[kConvRows] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kConvRows; ++i) {
        if (first + i >= sequence.query_len) break;
        rows[i] = load<uint32_t>(
            row_of(layer.qkvz, sequence.first_token + first + i, layer.stride) + pair.channel);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kConvRows; ++i) {
        const int t = first + i;
        if (t >= sequence.query_len) break;
        const Floats2 sums = pair.convolve(rows[i]);
        store(reinterpret_cast<float*>(shared.qkv[t]) + thread_index() * 2, sums);
        store(logged_input(sequence.replay_row + t) + pair.channel, rows[i]);
        const float squares = lane_sum<32>(sums[0] * sums[0] + sums[1] * sums[1]);
        if (thread_index() % 32 == 0)
          shared.squares[t][thread_index() / 64][thread_index() / 32 % 2] = squares;
      }
    }
  }

  // Of eight lanes, number t % 8 keeps token t's delta and output.
  NYBBLE_DEVICE static void recur(Shared& shared, State& state) {
    NYBBLE_UNROLL_BY(1)
    for (int t = 0; t < shared.sequence.query_len; ++t) {
      const auto& [q, k, v] = shared.qkv[t];
      const Floats2 recalled = read(state, k);
      const Floats2 gates = shared.gates[t];
      const float k_scale = inverse_length(shared.squares[t][1]);
      Floats2 delta = own_pair(v);
      NYBBLE_UNROLL
      for (int j = 0; j < 2; ++j)
        delta[j] = gates[1] * (delta[j] - gates[0] * k_scale * recalled[j]);
      uint32_t again = t;
      compute_now(again);  // So k is read again, and does not wait in registers.
      update(state, gates[0], shared.qkv[again][1], {{delta[0] * k_scale, delta[1] * k_scale}});
      const Floats2 output = read(state, q);
      if (thread_index() % kKeyLanes != t % kKeyLanes) continue;
      shared.results[t / kKeyLanes * 2][thread_index()] = delta;
      shared.results[t / kKeyLanes * 2 + 1][thread_index()] = output;
    }
  }

  NYBBLE_DEVICE void write_results(const Shared& shared, const VerifiedSpan& sequence) const {
    const DeltaShape& shape = args.layer.shape;
    NYBBLE_UNROLL_BY(1)
    for (int t = thread_index() % kKeyLanes; t < sequence.query_len; t += kKeyLanes) {
      const float q_scale = inverse_length(shared.squares[t][0]) * kQueryScale;
      const Floats2 output = shared.results[t / kKeyLanes * 2 + 1][thread_index()];
      store(
          row_of(outputs, (sequence.first_token + t) * shape.value_heads + head(), kDeltaHeadDim) +
              column(),
          Floats2{{output[0] * q_scale, output[1] * q_scale}});
      store(replay_row(sequence.replay_row + t) + DeltaReplayRow{shape}.delta(head()) + column(),
            shared.results[t / kKeyLanes * 2][thread_index()]);
    }
  }

  // The rest of the replay rows. The two blocks of a head take turns.
  NYBBLE_DEVICE void log_keys(const Shared& shared, const VerifiedSpan& sequence) const {
    const DeltaReplayRow columns{args.layer.shape};
    const int lane = thread_index() % 32;
    static_assert(kRows == kParts * kThreads / 32);
    const int t = thread_index() / 32 * kParts + block_x() % kParts;
    if (t >= sequence.query_len) return;
    const float k_scale = inverse_length(shared.squares[t][1]);
    Floats4 key = shared.qkv[t][1][lane];
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) key[j] *= k_scale;
    float* replayed = replay_row(sequence.replay_row + t);
    store(replayed + columns.key(head()) + lane * 4, key);
    if (lane == 0) replayed[columns.decay(head())] = shared.gates[t][0];
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const VerifiedSpan given = args.sequences[block_y()];
    if (given.query_len + given.accepted == 0) return leave_padding();
    if (thread_index() == 0) shared.sequence = given;
    State state;
    commit(shared, given, state);
    const VerifiedSpan& sequence = shared.sequence;
    if (thread_index() < kConvThreads) {
      ChannelPair pair = fetch_past(sequence);
      pdl_wait();
      convolve(shared, sequence, pair);
    } else {
      const HeadGates weights(args.layer, head());
      pdl_wait();
      if (const int t = thread_index() - kConvThreads; t < sequence.query_len) {
        const DeltaGates gates = weights.at(args.layer, sequence.first_token + t);
        shared.gates[t] = {{expf(gates.log_decay), gates.beta}};
      }
    }
    block_sync();
    take_half(shared, state);
    log_keys(shared, sequence);
    block_sync();
    recur(shared, state);
    write_results(shared, sequence);
  }
};

// The gated norm, by a block for each sequence and head, with 32 threads for a token at a time.
struct VerifyFinishKernel {
  static constexpr int kThreads = 128;
  static constexpr int kRowsAtOnce = kThreads / 32;
  using Shared = NoShared;

  GatedDeltaVerifyArgs args;
  const float* outputs;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const GatedDeltaArgs& layer = args.layer;
    const VerifiedSpan sequence = args.sequences[block_y()];
    const int column = block_x() * kDeltaHeadDim + thread_index() % 32 * 4;
    const auto weight = load<Floats4>(layer.norm_weight + thread_index() % 32 * 4);
    if (sequence.query_len + sequence.accepted == 0) return leave_padding();
    pdl_wait();
    if (thread_index() == 0) head_deferred(layer, sequence.state_index, block_x()).count = 0;
    NYBBLE_UNROLL_BY(1)
    for (int first = 0; first < sequence.query_len; first += 2 * kRowsAtOnce) {
      Floats4 out[2];
      Words2 z[2];
      const auto token = [&](int i) { return first + i * kRowsAtOnce + thread_index() / 32; };
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int row = sequence.first_token + min(token(i), sequence.query_len - 1);
        out[i] =
            load<Floats4>(row_of(outputs, row, layer.shape.value_heads * kDeltaHeadDim) + column);
        z[i] =
            load<Words2>(row_of(layer.qkvz, row, layer.stride) + layer.shape.channels() + column);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        float squares = 0;
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) squares += out[i][j] * out[i][j];
        const float scale = inverse_sqrt(lane_sum<32>(squares) / kDeltaHeadDim + layer.epsilon);
        if (token(i) >= sequence.query_len) continue;
        store(row_of(layer.out, sequence.first_token + token(i), layer.out_stride) + column,
              gate_quad(layer.shape, out[i], scale, weight, z[i]));
      }
    }
  }
};

}  // namespace

void gated_delta_verify(const Stream& stream, const GatedDeltaVerifyArgs& args,
                        Workspace workspace) {
  auto* outputs = static_cast<float*>(workspace.data);
  const int heads = args.layer.shape.value_heads;
  launch(stream, {kParts * heads, args.count}, VerifyKernel{args, outputs});
  launch(stream, {heads, args.count}, VerifyFinishKernel{args, outputs});
}

}  // namespace nybble::gpu
