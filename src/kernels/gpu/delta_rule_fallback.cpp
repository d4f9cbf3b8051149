// The operations of ops/standalone/delta_rule.h without matrix instructions.
#include "kernels/gpu/delta_rule.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// Token by token, with the state in registers and no barrier. 32 lanes hold 16 value indices of a
// head: 4 across by 8 down, with four blocks of 4 by 4 each. Either layout then loads whole
// sectors.
struct BareRecurrentKernel {
  static constexpr int kThreads = 64;
  static constexpr int kKeys = 16;
  static constexpr int kBlocksPerHead = kDeltaHeadDim / (kThreads / 2);
  using Shared = NoShared;
  using State = Floats4[kKeys];

  struct Token {
    Words2 q[4];
    Words2 k[4];
    Words2 v;
    DeltaGates gates;
  };

  DeltaRuleArgs args;

  // Neighbouring blocks of the grid read neighbouring memory.
  NYBBLE_DEVICE int sequence() const { return block_x() / kBlocksPerHead / args.value_heads; }
  NYBBLE_DEVICE int head() const { return block_x() / kBlocksPerHead % args.value_heads; }
  NYBBLE_DEVICE static int key(int i) { return i / 4 * 32 + thread_index() % 32 / 4 * 4 + i % 4; }
  NYBBLE_DEVICE static int first_value() {
    return (block_x() % kBlocksPerHead * kThreads + thread_index()) / 32 * 16 +
           thread_index() % 4 * 4;
  }

  NYBBLE_DEVICE static float element(const Words2& four, int i) {
    return i % 2 == 0 ? low_bf16(four[i / 2]) : high_bf16(four[i / 2]);
  }

  NYBBLE_DEVICE static float sum_over_keys(float value) {
    NYBBLE_UNROLL
    for (int mask = 4; mask < 32; mask *= 2) value += shuffle_xor(value, mask);
    return value;
  }

  // Calls visit(vector of `state`, its index in the stored states) for each.
  template <class Visit>
  NYBBLE_DEVICE void for_state(State& state, Visit&& visit) const {
    const ptrdiff_t matrix =
        static_cast<ptrdiff_t>(block_x() / kBlocksPerHead) * kDeltaHeadDim * kDeltaHeadDim;
    const ptrdiff_t first = matrix + (args.value_major ? first_value() * kDeltaHeadDim + key(0)
                                                       : key(0) * kDeltaHeadDim + first_value());
    const int pitch = args.value_major ? 32 : 32 * kDeltaHeadDim;
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) visit(state[i], first + i / 4 * pitch + i % 4 * kDeltaHeadDim);
  }

  // Each block of 4 by 4, to and from a value-major state.
  NYBBLE_DEVICE static void transpose(State& state) {
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      NYBBLE_UNROLL
      for (int j = 0; j < i % 4; ++j) {
        const float kept = state[i][j];
        state[i][j] = state[i / 4 * 4 + j][i % 4];
        state[i / 4 * 4 + j][i % 4] = kept;
      }
    }
  }

  NYBBLE_DEVICE Token fetch(int row) const {
    const int column = head() / (args.value_heads / args.key_heads) * kDeltaHeadDim;
    Token token;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      token.q[i] = load<Words2>(row_of(args.q.data, row, args.q.stride) + column + key(4 * i));
      token.k[i] = load<Words2>(row_of(args.k.data, row, args.k.stride) + column + key(4 * i));
    }
    token.v = load<Words2>(row_of(args.v.data, row, args.v.stride) + head() * kDeltaHeadDim +
                           first_value());
    token.gates = delta_gates(args, row, head());
    return token;
  }

  // One pass over the old state, on q and k before their normalization, gives every product.
  NYBBLE_DEVICE Floats4 advance(const Token& token, State& state) const {
    Floats4 state_k{};
    Floats4 state_q{};
    float qq = 0;
    float kk = 0;
    float qk = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      const float q = element(token.q[i / 4], i % 4);
      const float k = element(token.k[i / 4], i % 4);
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_k[j] += state[i][j] * k;
        state_q[j] += state[i][j] * q;
      }
      qq += q * q;
      kk += k * k;
      qk += q * k;
    }
    const float q_norm = inverse_sqrt(sum_over_keys(qq) + kL2Epsilon);
    const float k_norm = inverse_sqrt(sum_over_keys(kk) + kL2Epsilon);
    const float q_scale = args.normalized ? args.scale * q_norm : args.scale;
    const float k_scale = args.normalized ? k_norm : 1.0F;
    const float decay = expf(token.gates.log_decay);
    qk = sum_over_keys(qk);
    Floats4 out;
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float value = element(token.v, j);
      const float error = value - decay * k_scale * sum_over_keys(state_k[j]);
      const float update = token.gates.beta * error * k_scale;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        state[i][j] = decay * state[i][j] + element(token.k[i / 4], i % 4) * update;
      }
      out[j] = (decay * sum_over_keys(state_q[j]) + qk * update) * q_scale;
    }
    return out;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    State state = {};
    if (args.initial_state != nullptr) {
      for_state(state, [&](Floats4& mine, ptrdiff_t at) {
        mine = load<Floats4>(args.initial_state + at);
      });
    }
    const int first = args.sequences.start(sequence());
    const int end = args.sequences.start(sequence() + 1);
    Token next{};
    if (first < end) next = fetch(first);
    if (args.value_major) transpose(state);

    for (int row = first; row < end; ++row) {
      const Token token = next;
      if (row + 1 < end) next = fetch(row + 1);
      const Floats4 out = advance(token, state);
      if (thread_index() % 32 >= 4) continue;
      store(row_of(args.out, row, args.value_heads * kDeltaHeadDim) + head() * kDeltaHeadDim +
                first_value(),
            Words2{{pack_bf16x2(out[0], out[1]), pack_bf16x2(out[2], out[3])}});
    }

    if (args.final_state == nullptr) return;
    if (args.value_major) transpose(state);
    for_state(state, [&](Floats4& mine, ptrdiff_t at) { store(args.final_state + at, mine); });
  }
};

// A block per chunk and head, and a thread per column.
struct SubstitutionKernel {
  static constexpr int kThreads = kLargestTriangle;
  struct Shared {
    float x[kLargestTriangle][kLargestTriangle];
  };

  SolveTrilArgs args;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const auto [first_row, rows] = ChunkNumbers{args.sequences, args.size}.find(block_x());
    const int j = thread_index();
    if (j >= args.size) return;
    for (int i = 0; i < rows; ++i) {
      const ptrdiff_t row =
          (static_cast<ptrdiff_t>(first_row + i) * args.heads + block_y()) * args.size;
      float x = i == j ? 1.0F : 0.0F;
      for (int k = j; k < i; ++k) x -= args.a[row + k] * shared.x[k][j];
      shared.x[i][j] = x;
      if (args.f32) {
        static_cast<float*>(args.out)[row + j] = x;
      } else {
        static_cast<Bf16*>(args.out)[row + j] = round_bf16(x);
      }
    }
  }
};

}  // namespace

void delta_rule_recurrent(const Stream& stream, const DeltaRuleArgs& args,
                          Workspace /*workspace*/) {
  launch(stream, {args.sequences.count * args.value_heads * BareRecurrentKernel::kBlocksPerHead},
         BareRecurrentKernel{args});
}

void solve_tril_plain(const Stream& stream, const SolveTrilArgs& args, Workspace /*workspace*/) {
  launch(stream, {ChunkNumbers{args.sequences, args.size}.count(), args.heads},
         SubstitutionKernel{args});
}

}  // namespace nybble::gpu
