// The element-wise stages around the chunked delta rule.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu {
namespace {

constexpr int kHeadThreads = kDeltaHeadDim / 8;  // eight channels each

// A block per head of channels and chunk. A thread slides over 8 tokens.
struct ConvolveKernel {
  static constexpr int kRun = 8;
  static constexpr int kThreads = kHeadThreads * kDeltaChunk / kRun;
  static constexpr int kBlocksPerSm = 5;
  using Shared = NoShared;

  GatedDeltaArgs args;
  int first_chunk;
  Bf16* out;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const auto [sequence, chunk] = find_tile(args.batch, first_chunk + block_y(), kDeltaChunk);
    if (chunk < 0) return;
    const int channel = block_x() * kDeltaHeadDim + thread_index() % kHeadThreads * 8;
    const int first = chunk * kDeltaChunk + thread_index() / kHeadThreads * kRun;

    Words4 inputs[kRun + kConvWidth - 1] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kRun + kConvWidth - 1; ++i) {
      const int index = min(first + i - (kConvWidth - 1), sequence.query_len - 1);
      const Bf16* input = conv_input(args, sequence, index);
      if (input != nullptr) inputs[i] = load<Words4>(input + channel);
    }
    Floats4 taps[8];
    NYBBLE_UNROLL
    for (int c = 0; c < 8; ++c) taps[c] = load<Floats4>(args.conv_weight + (channel + c) * 4);

    NYBBLE_UNROLL
    for (int token = 0; token < kRun; ++token) {
      float values[8];
      float squares = 0;
      NYBBLE_UNROLL
      for (int c = 0; c < 8; ++c) {
        float sum = 0;
        NYBBLE_UNROLL
        for (int i = 0; i < kConvWidth; ++i) sum += taps[c][i] * bf16_at(inputs[token + i], c);
        values[c] = silu(sum);
        squares += values[c] * values[c];
      }
      if (block_x() < 2 * args.shape.key_heads) {
        const float scale = inverse_sqrt(lane_sum<kHeadThreads>(squares) + kL2Epsilon) *
                            (block_x() < args.shape.key_heads ? kQueryScale : 1.0F);
        for (float& value : values) value *= scale;
      }
      if (first + token < sequence.query_len) {
        const int row = (block_y() - chunk) * kDeltaChunk + first + token;
        store(row_of(out, row, args.shape.channels()) + channel, pack_bf16x8(values));
      }
    }
  }
};

struct RingKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  GatedDeltaArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int index = sequence.query_len - 1 - block_x();
    if (index < 0) return;
    const Bf16* input = conv_input(args, sequence, index);
    Bf16* ring = ring_row(args, sequence, sequence.context_len + index);
    for (int channel = thread_index() * 8; channel < args.shape.channels();
         channel += kThreads * 8) {
      store(ring + channel, load<Words4>(input + channel));
    }
  }
};

struct GateKernel {
  static constexpr int kThreads = 256;
  static constexpr int kHeads = kThreads / kHeadThreads;
  using Shared = NoShared;

  GatedDeltaArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int row = args.batch.first_token + block_x();
    const int head = block_y() * kHeads + thread_index() / kHeadThreads;
    const int first = thread_index() % kHeadThreads * 8;
    const bool active = head < args.shape.value_heads;
    Bf16* out = row_of(args.out, row, args.out_stride) + head * kDeltaHeadDim + first;
    const Bf16* z = row_of(args.qkvz, row, args.stride) + args.shape.channels();
    const Words4 outputs = active ? load<Words4>(out) : Words4{};
    const Words4 gates = active ? load<Words4>(z + head * kDeltaHeadDim + first) : Words4{};
    const Floats4 weights[2] = {load<Floats4>(args.norm_weight + first),
                                load<Floats4>(args.norm_weight + first + 4)};

    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) squares += bf16_at(outputs, i) * bf16_at(outputs, i);
    const float scale =
        inverse_sqrt(lane_sum<kHeadThreads>(squares) / kDeltaHeadDim + args.epsilon);
    float values[8];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      values[i] = bf16_at(outputs, i) * scale * weights[i / 4][i % 4] * silu(bf16_at(gates, i));
    }
    if (active) store(out, pack_bf16x8(values));
  }
};

}  // namespace

void convolve_chunks(const Stream& stream, const GatedDeltaArgs& args, int first, int count,
                     Bf16* out) {
  launch(stream, {args.shape.channels() / kDeltaHeadDim, count}, ConvolveKernel{args, first, out});
}

void update_conv_rings(const Stream& stream, const GatedDeltaArgs& args) {
  launch(stream, {kConvWidth, args.batch.count}, RingKernel{args});
}

void gate_outputs(const Stream& stream, const GatedDeltaArgs& args) {
  launch(stream, {args.batch.num_tokens, ceil_div(args.shape.value_heads, GateKernel::kHeads)},
         GateKernel{args});
}

}  // namespace nybble::gpu
