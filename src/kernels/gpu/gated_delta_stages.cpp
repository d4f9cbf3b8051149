// The element-wise stages around the chunked delta rule.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/gated_delta.h"

namespace nybble::gpu {
namespace {

constexpr int kHeadThreads = kDeltaHeadDim / 8;  // eight channels each

// A block per head of channels and part of a chunk. A thread slides over up to kRun tokens.
struct ConvolveKernel {
  static constexpr int kRun = 8;
  static constexpr int kThreads = kHeadThreads * kDeltaChunk / kRun;
  static constexpr int kBlocksPerSm = 4;
  using Shared = NoShared;

  GatedDeltaArgs args;
  int first_chunk;
  Bf16* out;
  int part_bits;  // a chunk has 2^this parts

  // So that the scan finds the whole state, and finds it in L2.
  NYBBLE_DEVICE void settle_state(const SequenceSpan& sequence, int head) const {
    constexpr int kRows = 8;
    const DeferredUpdates& deferred = head_deferred(args, sequence.state_index, head);
    float* state = head_state(args, sequence, head);
    int count = 0;
    if (sequence.context_len > 0) {
      count = deferred.count;
      prefetch_state<kThreads>(state);
    }
    const int value = thread_index() % 32 * 4;
    for (int key = thread_index() / 32 * kRows; count > 0 && key < kDeltaHeadDim;
         key += kThreads / 32 * kRows) {
      float* first = state + key * kDeltaHeadDim + value;
      Floats4 rows[kRows];
      NYBBLE_UNROLL
      for (int i = 0; i < kRows; ++i) rows[i] = load<Floats4>(first + i * kDeltaHeadDim);
      apply_deferred(rows, deferred, count, key, value);
      NYBBLE_UNROLL
      for (int i = 0; i < kRows; ++i) store(first + i * kDeltaHeadDim, rows[i]);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int in_segment = block_y() >> part_bits;
    const int run = kRun >> part_bits;
    const int start = (block_y() - (in_segment << part_bits)) * (kDeltaChunk >> part_bits);
    const auto [sequence, chunk] = find_tile(args.batch, first_chunk + in_segment, kDeltaChunk);
    if (chunk < 0) return pdl_wait();
    if (const int head = block_x() - 2 * args.shape.key_heads; chunk + start == 0 && head >= 0) {
      settle_state(sequence, head);
    }
    const int channel = block_x() * kDeltaHeadDim + thread_index() % kHeadThreads * 8;
    const int first = chunk * kDeltaChunk + start + thread_index() / kHeadThreads * run;
    Floats4 taps[8];
    NYBBLE_UNROLL
    for (int c = 0; c < 8; ++c) taps[c] = load<Floats4>(args.conv_weight + (channel + c) * 4);
    pdl_wait();

    Words4 inputs[kRun + kConvWidth - 1] = {};
    NYBBLE_UNROLL
    for (int i = 0; i < kRun + kConvWidth - 1; ++i) {
      if (i >= run + kConvWidth - 1) continue;
      const int index = min(first + i - (kConvWidth - 1), sequence.query_len - 1);
      const Bf16* input = conv_input(args, sequence, index);
      if (input != nullptr) inputs[i] = load<Words4>(input + channel);
    }

    NYBBLE_UNROLL
    for (int token = 0; token < kRun; ++token) {
      if (token >= run) continue;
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
        const int row = (in_segment - chunk) * kDeltaChunk + first + token;
        store(row_of(out, row, args.shape.channels()) + channel, pack_bf16x8(values));
      }
    }
  }
};

// A thread per eight columns of a row. The first rows are the tokens' outputs, and the rest are the
// sequences' rows of conv_state.
struct FinishKernel {
  static constexpr int kThreads = 256;
  static constexpr int kHeads = kThreads / kHeadThreads;
  using Shared = NoShared;

  GatedDeltaArgs args;

  NYBBLE_ANYWHERE static int parts(const DeltaShape& shape) {
    return ceil_div(shape.value_heads, kHeads);
  }

  // The snapshot may need what this row of conv_state has held so far, so one thread does both.
  NYBBLE_DEVICE void update_ring(int row) const {
    const SequenceSpan sequence = args.batch.sequences[row / kConvWidth];
    const int index = sequence.query_len - 1 - row % kConvWidth;
    const int position = sequence.context_len + index + kConvWidth;
    const auto [saved, snapshot] = args.snapshot;
    const bool saves = saved > 0 && row / kConvWidth + 1 == args.batch.count;
    const int saved_index = index - round_up(max(index + 1 - saved, 0), kConvWidth);
    const Bf16* saved_input = saves ? conv_input(args, sequence, saved_index) : nullptr;
    const int thread = block_y() * kThreads + thread_index();
    pdl_wait();
    if (row % kConvWidth == 0 && thread < args.shape.value_heads) {
      head_deferred(args, sequence.state_index, thread).count = 0;
      if (saves) head_deferred(args, snapshot, thread).count = 0;
    }
    for (int channel = thread * 8; channel < args.shape.channels();
         channel += parts(args.shape) * kThreads * 8) {
      if (saved_input != nullptr)
        store(ring_row(args, snapshot, position) + channel, load<Words4>(saved_input + channel));
      if (index < 0) continue;
      store(ring_row(args, sequence, position) + channel,
            load<Words4>(conv_input(args, sequence, index) + channel));
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    if (block_x() >= args.batch.num_tokens) return update_ring(block_x() - args.batch.num_tokens);
    const int row = args.batch.first_token + block_x();
    const int head = block_y() * kHeads + thread_index() / kHeadThreads;
    const int first = thread_index() % kHeadThreads * 8;
    const bool active = head < args.shape.value_heads;
    Bf16* out = row_of(args.out, row, args.out_stride) + head * kDeltaHeadDim + first;
    const Bf16* z = row_of(args.qkvz, row, args.stride) + args.shape.channels();
    const Floats4 weights[2] = {load<Floats4>(args.norm_weight + first),
                                load<Floats4>(args.norm_weight + first + 4)};
    pdl_wait();

    const Words4 outputs = active ? load<Words4>(out) : Words4{};
    const Words4 gates = active ? load<Words4>(z + head * kDeltaHeadDim + first) : Words4{};
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) squares += bf16_at(outputs, i) * bf16_at(outputs, i);
    const float scale =
        inverse_sqrt(lane_sum<kHeadThreads>(squares) / kDeltaHeadDim + args.epsilon);
    float values[8];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      values[i] = bf16_at(outputs, i) * scale * weights[i / 4][i % 4] *
                  delta_gate(args.shape, bf16_at(gates, i));
    }
    if (active) store(out, pack_bf16x8(values));
  }
};

}  // namespace

void convolve_chunks(const Stream& stream, const GatedDeltaArgs& args, int first, int count,
                     Bf16* out) {
  const int heads = args.shape.channels() / kDeltaHeadDim;
  // A short prompt would leave SMs idle, and take as long as one thread does.
  const int part_bits = heads * count <= stream.num_sms ? 2 : 0;
  launch(stream, {heads, count << part_bits}, ConvolveKernel{args, first, out, part_bits});
}

void finish_chunks(const Stream& stream, const GatedDeltaArgs& args) {
  launch(stream,
         {args.batch.num_tokens + kConvWidth * args.batch.count, FinishKernel::parts(args.shape)},
         FinishKernel{args});
}

}  // namespace nybble::gpu
