#include "kernels/gpu/attention_splits.h"

namespace nybble::gpu {
namespace {

struct Softmax {
  float best = -INFINITY;
  float total = 0;
  float sum = 0;
};

// The first `count` of them.
template <int kCount>
NYBBLE_DEVICE Softmax merge(const Softmax (&parts)[kCount], int count) {
  Softmax whole;
  NYBBLE_UNROLL
  for (const Softmax& part : parts) whole.best = fmaxf(whole.best, part.best);
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float weight = i < count ? fast_exp2(parts[i].best - whole.best) : 0.0F;
    whole.total += weight * parts[i].total;
    whole.sum += weight * parts[i].sum;
  }
  return whole;
}

// Merges the splits of some elements of one head and sequence. kGroups groups of threads share out
// the splits, so that all the loads are in flight at once.
template <int kGroups, int kEach>
struct MergeKernel {
  static constexpr int kThreads = kMaxTunedHeadDim;
  static constexpr int kElements = kThreads / kGroups;
  struct Shared {
    Softmax groups[kGroups][kElements];
    int used;  // splits
  };

  AttentionArgs args;
  Splits splits;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int used = splits.range(args.shape, sequence).used();
    const int dim = args.shape.head_dim;
    const int head = block_x() % args.shape.query_heads;
    const int group = thread_index() / kElements;
    const int element = block_x() / args.shape.query_heads * kElements + thread_index() % kElements;
    int held = min(element, dim - 1);
    int gate_column = head * args.shape.query_pitch() + args.shape.gate_offset() + held;
    int starts[kEach];
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      starts[i] = splits.offset(args.shape, block_y(), head, min(group * kEach + i, used - 1));
      compute_now(starts[i]);
    }
    compute_now(held);
    compute_now(gate_column);
    // The assembler would move all this below the wait, but it keeps a barrier in its place.
    if (thread_index() == 0) shared.used = used;
    block_sync();
    pdl_wait();

    const float gate =
        args.shape.gated
            ? to_float(row_of(args.qkv, sequence.first_token, args.stride)[gate_column])
            : 0.0F;
    Softmax parts[kEach];
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const auto stats = load<Floats2>(splits.partials + starts[i] + dim);
      parts[i] = {stats[0], stats[1], splits.partials[starts[i] + held]};
    }
    shared.groups[group][thread_index() % kElements] = merge(parts, shared.used - group * kEach);
    block_sync();
    if (group != 0 || element >= dim) return;
    Softmax groups[kGroups];
    NYBBLE_UNROLL
    for (int i = 0; i < kGroups; ++i) groups[i] = shared.groups[i][thread_index()];
    const Softmax whole = merge(groups, kGroups);
    const float total = whole.total + sink_weight(args, head, whole.best);
    write_attention(args, sequence.first_token, head, element, fast_divide(whole.sum, total), gate);
  }
};

// With few splits there are many sequences, so a thread takes four elements and all their splits.
struct MergeFewKernel {
  static constexpr int kThreads = 256;
  static constexpr int kSplits = 4;
  using Shared = NoShared;

  AttentionArgs args;
  Splits splits;
  Divisor dim;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const SequenceSpan sequence = args.batch.sequences[block_y()];
    const int used = splits.range(args.shape, sequence).used();
    const int column = (block_x() * kThreads + thread_index()) * 4;
    const int head = dim.divide(column);
    const int element = column - head * dim.value;
    pdl_wait();
    if (head >= args.shape.query_heads) return;

    float gates[4];
    Softmax parts[4][kSplits];
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i)
      gates[i] = output_gate(args, sequence.first_token, head, element + i);
    NYBBLE_UNROLL
    for (int split = 0; split < kSplits; ++split) {
      const float* partial = splits.partial(args.shape, block_y(), head, min(split, used - 1));
      const auto stats = load<Floats2>(partial + dim.value);
      const auto sums = load<Floats4>(partial + element);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) parts[i][split] = {stats[0], stats[1], sums[i]};
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Softmax whole = merge(parts[i], used);
      const float total = whole.total + sink_weight(args, head, whole.best);
      write_attention(args, sequence.first_token, head, element + i, whole.sum / total, gates[i]);
    }
  }
};

template <class Kernel>
void launch_merge(const Stream& stream, const AttentionArgs& args, const Splits& splits) {
  const int parts = ceil_div(args.shape.head_dim, Kernel::kElements);
  launch(stream, {args.shape.query_heads * parts, args.batch.count}, Kernel{args, splits});
}

}  // namespace

void merge_splits(const Stream& stream, const AttentionArgs& args, const Splits& splits) {
  if (splits.count <= MergeFewKernel::kSplits) {
    const int width = args.shape.query_heads * args.shape.head_dim;
    return launch(stream, {ceil_div(width, 4 * MergeFewKernel::kThreads), args.batch.count},
                  MergeFewKernel{args, splits, Divisor(args.shape.head_dim)});
  }
  if (splits.count <= 16) return launch_merge<MergeKernel<2, 8>>(stream, args, splits);
  if (splits.count <= 64) return launch_merge<MergeKernel<8, 8>>(stream, args, splits);
  launch_merge<MergeKernel<16, DecodeSplits::kMax / 16>>(stream, args, splits);
}

}  // namespace nybble::gpu
