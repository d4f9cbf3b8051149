// The whole Gated DeltaNet mixer for one token of each sequence: decode on AMD's GPUs.
#include "kernels/gpu/gated_delta.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// A block per sequence and value head, with the head's state in registers: each group of 32 threads
// holds 16 key indices, and each thread 4 value indices of those.
struct RecurrentKernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;
  [[maybe_unused]] static constexpr bool kSpreads = true;
  static constexpr int kGroups = kThreads / 32;
  static constexpr int kKeys = kDeltaHeadDim / kGroups;
  static constexpr int kConvThreads = 3 * kDeltaHeadDim / 2;  // two channels each
  struct Shared {
    alignas(16) float qkv[3][kDeltaHeadDim];
    Floats4 state_k[kGroups][32];
    Floats4 state_q[kGroups][32];
    Floats4 products[kGroups];  // q.q, k.k, q.k
    DeltaGates gates;
  };

  GatedDeltaArgs args;
  int lead;  // blocks

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int head = block_x();
    const int group = thread_index() / 32;
    const int lane = thread_index() % 32;

    // Fetch all that does not depend on this step while the projections finish.
    float* stored = head_state(args, sequence, head) + group * kKeys * kDeltaHeadDim + lane * 4;
    Floats4 state[kKeys] = {};
    DeferredUpdates& deferred = head_deferred(args, sequence.state_index, head);
    int count = 0;
    if (sequence.context_len > 0) {
      count = deferred.count;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys; ++i) state[i] = load<Floats4>(stored + i * kDeltaHeadDim);
    }
    const HeadGates gates(args, head);
    const bool convolves = thread_index() < kConvThreads;
    ChannelPair pair{};
    if (convolves) pair = ChannelPair::fetch(args, sequence, head);
    const auto norm_weight = load<Floats4>(args.norm_weight + lane * 4);
    // A block's loads and stores take turns, so a later block's loads fill the gaps.
    prefetch_later_state<kThreads>(args, lead);
    apply_deferred(state, deferred, count, group * kKeys, lane * 4);
    pdl_wait();

    const int row = sequence.first_token;
    const Bf16* input = row_of(args.qkvz, row, args.stride);
    const int out_column = head * kDeltaHeadDim + lane * 4;
    const auto z = load<Words2>(input + args.shape.channels() + out_column);

    if (convolves) {
      const auto newest = load<uint32_t>(input + pair.channel);
      store(&shared.qkv[0][0] + thread_index() * 2, pair.convolve(newest));
      // Heads that share a key head write the same bits here.
      store(ring_row(args, sequence, sequence.context_len) + pair.channel, newest);
    } else if (thread_index() == kConvThreads) {
      shared.gates = gates.at(args, row);
    }
    block_sync();

    // One pass over the old state, on q and k before their normalization, gives every product.
    const float* q = shared.qkv[0] + group * kKeys;
    const float* k = shared.qkv[1] + group * kKeys;
    Floats4 state_k{};
    Floats4 state_q{};
    Floats4 products{};
    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) {
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_k[j] += state[i][j] * k[i];
        state_q[j] += state[i][j] * q[i];
      }
      products[0] += q[i] * q[i];
      products[1] += k[i] * k[i];
      products[2] += q[i] * k[i];
    }
    shared.state_k[group][lane] = state_k;
    shared.state_q[group][lane] = state_q;
    if (lane == 0) shared.products[group] = products;
    block_sync();

    state_k = state_q = products = Floats4{};
    NYBBLE_UNROLL_BY(2)
    for (int other = 0; other < kGroups; ++other) {
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        state_k[j] += shared.state_k[other][lane][j];
        state_q[j] += shared.state_q[other][lane][j];
        products[j] += shared.products[other][j];
      }
    }
    const float q_scale = inverse_sqrt(products[0] + kL2Epsilon) * kQueryScale;
    const float k_scale = inverse_sqrt(products[1] + kL2Epsilon);
    const float decay = expf(shared.gates.log_decay);
    Floats4 out;
    float squares = 0;
    NYBBLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float error = shared.qkv[2][lane * 4 + j] - decay * k_scale * state_k[j];
      const float update = shared.gates.beta * error * k_scale;
      NYBBLE_UNROLL
      for (int i = 0; i < kKeys; ++i) state[i][j] = decay * state[i][j] + k[i] * update;
      out[j] = (decay * state_q[j] + products[2] * update) * q_scale;
      squares += out[j] * out[j];
    }

    const float scale = inverse_sqrt(lane_sum<32>(squares) / kDeltaHeadDim + args.epsilon);
    if (group == 0) {
      store(row_of(args.out, row, args.out_stride) + out_column,
            gate_quad(args.shape, out, scale, norm_weight, z));
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kKeys; ++i) store(stored + i * kDeltaHeadDim, state[i]);
    if (thread_index() == 0) deferred.count = 0;
  }
};

}  // namespace

void gated_delta_recurrent(const Stream& stream, const GatedDeltaArgs& args,
                           Workspace /*workspace*/) {
  if (args.batch.max_query_len > 1) return recur_by_columns(stream, args);
  launch(stream, {args.shape.value_heads, args.batch.count}, RecurrentKernel{args, stream.num_sms});
}

}  // namespace nybble::gpu
