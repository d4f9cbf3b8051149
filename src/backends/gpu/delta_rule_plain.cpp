// The operations of ops/delta_rule.h without matrix instructions.
#include "backends/gpu/delta_rule.h"
#include "backends/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// Token by token, with the state in registers and no barrier. A thread has 16 key indices by 4
// value indices, and eight neighbouring lanes have all the keys.
struct BareRecurrentKernel {
  static constexpr int kThreads = 64;
  static constexpr int kKeys = 16;
  static constexpr int kLanes = kDeltaHeadDim / kKeys;
  static constexpr int kBlocksPerHead = kDeltaHeadDim / (kThreads / kLanes * 4);
  using Shared = NoShared;
  using State = Floats4[kKeys];

  struct Token {
    Words4 q[2];
    Words4 k[2];
    Words2 v;
    DeltaGates gates;
  };

  DeltaRuleArgs args;

  NYBBLE_DEVICE static int head() { return block_y() / kBlocksPerHead; }
  NYBBLE_DEVICE static int first_key() { return thread_index() % kLanes * kKeys; }
  NYBBLE_DEVICE static int first_value() {
    return (block_y() % kBlocksPerHead * kThreads + thread_index()) / kLanes * 4;
  }

  // Of the thread's vector i in a stored state. Value-major ones hold transposed blocks of 4 by 4.
  NYBBLE_DEVICE ptrdiff_t stored_at(int i) const {
    const int row = args.value_major ? first_value() + i % 4 : first_key() + i;
    const int column = args.value_major ? first_key() + i / 4 * 4 : first_value();
    const ptrdiff_t matrix = static_cast<ptrdiff_t>(block_x()) * args.value_heads + head();
    return (matrix * kDeltaHeadDim + row) * kDeltaHeadDim + column;
  }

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
    const int column = head() / (args.value_heads / args.key_heads) * kDeltaHeadDim + first_key();
    const Bf16* q = row_of(args.q.data, row, args.q.stride) + column;
    const Bf16* k = row_of(args.k.data, row, args.k.stride) + column;
    const Bf16* v = row_of(args.v.data, row, args.v.stride) + head() * kDeltaHeadDim;
    return {{load<Words4>(q), load<Words4>(q + 8)},
            {load<Words4>(k), load<Words4>(k + 8)},
            load<Words2>(v + first_value()),
            delta_gates(args, row, head())};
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
      const float q = bf16_at(token.q[i / 8], i % 8);
      const float k = bf16_at(token.k[i / 8], i % 8);
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_k[j] += state[i][j] * k;
        state_q[j] += state[i][j] * q;
      }
      qq += q * q;
      kk += k * k;
      qk += q * k;
    }
    const float q_norm = inverse_sqrt(lane_sum<kLanes>(qq) + kL2Epsilon);
    const float k_norm = inverse_sqrt(lane_sum<kLanes>(kk) + kL2Epsilon);
    const float q_scale = args.normalized ? args.scale * q_norm : args.scale;
    const float k_scale = args.normalized ? k_norm : 1.0F;
    const float decay = expf(token.gates.log_decay);
    qk = lane_sum<kLanes>(qk);
    Floats4 out;
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float value = j % 2 == 0 ? low_bf16(token.v[j / 2]) : high_bf16(token.v[j / 2]);
      const float error = value - decay * k_scale * lane_sum<kLanes>(state_k[j]);
      const float update = token.gates.beta * error * k_scale;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys; ++i) {
        state[i][j] = decay * state[i][j] + bf16_at(token.k[i / 8], i % 8) * update;
      }
      out[j] = (decay * lane_sum<kLanes>(state_q[j]) + qk * update) * q_scale;
    }
    return out;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    wait_for_inputs();
    State state = {};
    if (args.initial_state != nullptr) {
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys; ++i) state[i] = load<Floats4>(args.initial_state + stored_at(i));
    }
    const int first = args.sequences.start(block_x());
    const int end = args.sequences.start(block_x() + 1);
    Token next{};
    if (first < end) next = fetch(first);
    if (args.value_major) transpose(state);

    for (int row = first; row < end; ++row) {
      const Token token = next;
      if (row + 1 < end) next = fetch(row + 1);
      const Floats4 out = advance(token, state);
      if (thread_index() % kLanes != 0) continue;
      store(row_of(args.out, row, args.value_heads * kDeltaHeadDim) + head() * kDeltaHeadDim +
                first_value(),
            Words2{{pack_bf16x2(out[0], out[1]), pack_bf16x2(out[2], out[3])}});
    }

    if (args.final_state == nullptr) return;
    if (args.value_major) transpose(state);
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) store(args.final_state + stored_at(i), state[i]);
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
    wait_for_inputs();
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

void delta_rule_recurrent(const Queue& queue, const DeltaRuleArgs& args, Workspace /*workspace*/) {
  launch(queue, {args.sequences.count, args.value_heads * BareRecurrentKernel::kBlocksPerHead},
         BareRecurrentKernel{args});
}

void solve_tril_plain(const Queue& queue, const SolveTrilArgs& args, Workspace /*workspace*/) {
  launch(queue, {ChunkNumbers{args.sequences, args.size}.count(), args.heads},
         SubstitutionKernel{args});
}

}  // namespace nybble::gpu
