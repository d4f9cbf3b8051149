// The operations on several residual streams.
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/rms_norm.h"

namespace nybble::gpu {
namespace {

constexpr int kStreamThreads = 256;

struct StreamNorm {
  int width;
  float epsilon;
};

// block_x() is the token and block_y() the stream, which stays in registers: kHeld quads a thread.
template <int kHeld>
struct UpdateStreamsKernel {
  static constexpr int kThreads = kStreamThreads;
  static constexpr int kBlocksPerSm = kHeld <= 3 ? 4 : 2;
  using Shared = RowSquares<kThreads>;

  UpdateStreamsArgs args;

  NYBBLE_DEVICE static int column(int i) { return (i * kThreads + thread_index()) * 4; }

  NYBBLE_DEVICE void fetch(const float* matrix, ptrdiff_t start, Floats4 (&into)[kHeld]) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const bool exists = matrix != nullptr && column(i) < args.shape.width;
      into[i] = exists ? load<Floats4>(matrix + start + column(i)) : Floats4{};
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const ptrdiff_t token = block_x();
    const int first = block_y() * args.shape.width;
    Floats4 weights[kHeld];
    fetch(args.weight, first, weights);
    pdl_wait();

    Floats4 x[kHeld];
    Floats4 branch[kHeld];
    fetch(args.streams, (args.gather != nullptr ? args.gather[token] : token) * args.stride + first,
          x);
    fetch(args.branch, token * args.branch_stride, branch);
    const float logit =
        args.logits != nullptr ? args.logits[token * args.logits_stride + block_y()] : 0.0F;
    const float share = 2 * sigmoid(logit / static_cast<float>(args.shape.count));
    const ptrdiff_t start = token * args.stride + first;
    float squares = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) {
        x[i][j] += share * branch[i][j];
        squares += x[i][j] * x[i][j];
      }
      if (args.updated != nullptr && column(i) < args.shape.width)
        store(args.updated + start + column(i), x[i]);
    }
    if (args.normed == nullptr) return;
    shared.add(squares);
    block_sync();
    const float scale = shared.scale(StreamNorm{args.shape.width, args.epsilon});
    NYBBLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < args.shape.width)
        store(args.normed + start + column(i), normed_quad(x[i], scale, weights[i]));
    }
  }
};

// block_x() is the token.
struct SiluKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  SiluArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int column = block_y() * kThreads + thread_index();
    pdl_wait();
    if (column >= args.width) return;
    row_of(args.out, block_x(), args.out_stride)[column] =
        round_bf16(silu(args.factor * row_of(args.x, block_x(), args.stride)[column]));
  }
};

// block_x() is the token, and a thread has that many pairs of columns.
template <int kPairs>
struct MixStreamsKernel {
  static constexpr int kThreads = 64;
  using Shared = NoShared;

  MixStreamsArgs args;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    using Pairs = Vector<uint32_t, kPairs>;
    const int column = (block_y() * kThreads + thread_index()) * 2 * kPairs;
    const float share = 1 / static_cast<float>(args.shape.count);
    pdl_wait();
    if (column >= args.shape.width) return;
    Floats2 sums[kPairs] = {};
    NYBBLE_UNROLL_BY(4)
    for (int stream = 0; stream < args.shape.count; ++stream) {
      const int at = stream * args.shape.width + column;
      const auto normed = load<Pairs>(row_of(args.normed, block_x(), args.stride) + at);
      const auto gates = load<Pairs>(row_of(args.gates, block_x(), args.stride) + at);
      NYBBLE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        sums[i][0] += sigmoid(low_bf16(gates[i])) * low_bf16(normed[i]);
        sums[i][1] += sigmoid(high_bf16(gates[i])) * high_bf16(normed[i]);
      }
    }
    Pairs means;
    NYBBLE_UNROLL
    for (int i = 0; i < kPairs; ++i) means[i] = pack_bf16x2(sums[i][0] * share, sums[i][1] * share);
    store(row_of(args.out, block_x(), args.out_stride) + column, means);
    if (args.zeros == nullptr) return;
    float* zeros = row_of(args.zeros, block_x(), args.out_stride) + column;
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) store(zeros + i * kPairs, Vector<float, kPairs>{});
  }
};

// block_x() is the token and block_y() the stream.
struct GateStreamsKernel {
  static constexpr int kThreads = kStreamThreads;
  struct Shared {
    RowSquares<kThreads> key;
    RowSquares<kThreads> stream;
    RowSquares<kThreads> value;
    RowSquares<kThreads> products;
  };

  GateStreamsArgs args;

  NYBBLE_DEVICE static Floats4 widen(const Bf16* quad) {
    const auto pairs = load<Words2>(quad);
    return {{low_bf16(pairs[0]), high_bf16(pairs[0]), low_bf16(pairs[1]), high_bf16(pairs[1])}};
  }
  NYBBLE_DEVICE static float total(const RowSquares<kThreads>& parts) {
    float sum = 0;
    NYBBLE_UNROLL
    for (const float part : parts.wave_sums) sum += part;
    return sum;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int width = args.shape.width;
    const int first = block_y() * width;
    const Bf16* offer = row_of(args.offer, block_x(), args.offer_stride);
    const Bf16* values = offer + args.shape.total();
    float* stream = row_of(args.streams, block_x(), args.stride) + first;
    pdl_wait();

    Floats4 sums = {};
    for (int at = thread_index() * 4; at < width; at += kThreads * 4) {
      const Floats4 key = widen(offer + first + at);
      const Floats4 value = widen(values + at);
      const auto x = load<Floats4>(stream + at);
      const auto key_norm = load<Floats4>(args.key_norm + first + at);
      const auto stream_norm = load<Floats4>(args.stream_norm + first + at);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[0] += key[i] * key[i];
        sums[1] += x[i] * x[i];
        sums[2] += value[i] * value[i];
        sums[3] += key[i] * key_norm[i] * x[i] * stream_norm[i];
      }
    }
    shared.key.add(sums[0]);
    shared.stream.add(sums[1]);
    shared.value.add(sums[2]);
    shared.products.add(sums[3]);
    block_sync();

    const StreamNorm norm{width, args.epsilon};
    const float a = total(shared.products) * shared.key.scale(norm) * shared.stream.scale(norm) *
                    inverse_sqrt(static_cast<float>(width));
    const float size = fmaxf(fabsf(a), GateStreamsArgs::kLeastAgreement);
    const float root = size * inverse_sqrt(size);
    const float gate = sigmoid(a > 0 ? root : a < 0 ? -root : a);
    const float scale =
        gate *
        inverse_sqrt(gate * gate * total(shared.value) / static_cast<float>(width) + args.epsilon);
    for (int at = thread_index() * 4; at < width; at += kThreads * 4) {
      const Floats4 value = widen(values + at);
      auto x = load<Floats4>(stream + at);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) x[i] += gate * value[i];
      store(stream + at, x);
      store(row_of(args.normed, block_x(), args.stride) + first + at,
            normed_quad(value, scale, load<Floats4>(args.taken_norm + first + at)));
    }
  }
};

}  // namespace

void update_streams(const Stream& stream, const UpdateStreamsArgs& args, Workspace /*workspace*/) {
  constexpr int kAtOnce = 4 * kStreamThreads;
  const Grid grid{args.num_tokens, args.shape.count};
  if (args.shape.width <= 3 * kAtOnce) return launch(stream, grid, UpdateStreamsKernel<3>{args});
  launch(stream, grid, UpdateStreamsKernel<kMaxStreamWidth / kAtOnce>{args});
}

void silu_rows(const Stream& stream, const SiluArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, ceil_div(args.width, SiluKernel::kThreads)}, SiluKernel{args});
}

void mix_streams(const Stream& stream, const MixStreamsArgs& args, Workspace /*workspace*/) {
  const auto mix = [&](const auto& kernel, int pairs) {
    launch(stream, {args.num_tokens, ceil_div(args.shape.width, 2 * pairs * kernel.kThreads)},
           kernel);
  };
  // A few tokens take as long as one thread's instructions.
  args.num_tokens <= 8 ? mix(MixStreamsKernel<1>{args}, 1) : mix(MixStreamsKernel<4>{args}, 4);
}

void gate_streams(const Stream& stream, const GateStreamsArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, args.shape.count}, GateStreamsKernel{args});
}

}  // namespace nybble::gpu
