// Packs the operands of patch_attention, and computes it with no matrix instructions.
#include "kernels/gpu/patch_attention.h"

#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

using Octet = PackedHeads::Octet;
constexpr int kOctetWords = sizeof(Octet) / sizeof(uint32_t);
constexpr uint32_t kBf16One = 0x3F80;

// A block takes 8 patches, and a thread the same word of their octet in every head. So it works out
// its angle once.
struct PackHeadsKernel {
  static constexpr int kThreads = kOctetWords;
  using Shared = NoShared;

  PatchAttentionArgs args;
  PackedHeads packed;

  NYBBLE_DEVICE const Bf16* patch_row(int index) const {
    return row_of(args.qkv, min(block_x() * 8 + index, args.grid.count() - 1), args.stride);
  }
  NYBBLE_DEVICE void put(int part, int head, uint32_t word) const {
    reinterpret_cast<uint32_t*>(packed.of(part, head) + block_x())[thread_index()] = word;
  }

  NYBBLE_DEVICE void pack_rotated(int part) const {
    const int half = args.shape.head_dim / 2;
    const int index = thread_index() / 4 % 8;
    const int pair = thread_index() / 32 * 4 + thread_index() % 4;
    const int patch = min(block_x() * 8 + index, args.grid.count() - 1);
    float sine;
    float cosine;
    sincosf(args.angle(args.grid.place(patch), min(pair, half - 1)), &sine, &cosine);
    const Bf16* source = patch_row(index) + part * args.shape.width() + min(pair, half - 1);
    for_each_head(
        [&](int column) {
          return source[column].bits | uint32_t{source[column + half].bits} << 16;
        },
        [&](int head, uint32_t word) {
          const float a = low_bf16(word);
          const float b = high_bf16(word);
          put(part, head,
              pair < half ? pack_bf16x2(a * cosine - b * sine, b * cosine + a * sine) : 0);
        });
  }

  NYBBLE_DEVICE void pack_values() const {
    const int element = thread_index() / 4;
    const int index = thread_index() % 4 * 2;
    const int left = args.grid.count() - block_x() * 8 - index;
    const uint32_t real = left >= 2 ? ~0U : left == 1 ? 0xFFFF : 0;
    const int offset = 2 * args.shape.width() + min(element, args.shape.head_dim - 1);
    const Bf16* low = patch_row(index) + offset;
    const Bf16* high = patch_row(index + 1) + offset;
    const uint32_t padding = element >= kMaxPatchHeadDim ? kBf16One << 16 | kBf16One : 0;
    for_each_head([&](int column) { return low[column].bits | uint32_t{high[column].bits} << 16; },
                  [&](int head, uint32_t word) {
                    put(PackedHeads::kValues, head,
                        (element < args.shape.head_dim ? word : padding) & real);
                  });
  }

  // Several heads' loads are in flight before the first store.
  template <class Fetch, class Use>
  NYBBLE_DEVICE void for_each_head(const Fetch& fetch, const Use& use) const {
    constexpr int kAtOnce = 8;
    for (int first = 0; first < args.shape.heads; first += kAtOnce) {
      uint32_t words[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        words[i] = fetch(min(first + i, args.shape.heads - 1) * args.shape.head_dim);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < args.shape.heads) use(first + i, words[i]);
      }
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    block_y() == PackedHeads::kValues ? pack_values() : pack_rotated(block_y());
  }
};

// A thread per query and head. All of them take the same 8 keys at a time, from shared memory.
struct PlainPatchKernel {
  static constexpr int kThreads = PackedHeads::kPatchMultiple;
  static constexpr int kDim = kMaxPatchHeadDim;
  struct Shared {
    Floats4 keys[kDim / 8][8][2];  // as in an octet
    Floats4 values[kDim / 8][8][2];
  };

  PatchAttentionArgs args;
  PackedHeads packed;

  NYBBLE_DEVICE static void widen(const Octet& octet, Floats4 (&into)[kDim / 8][8][2]) {
    for (int i = thread_index(); i < 2 * kDim; i += kThreads) {
      const auto words = load<Words2>(&octet.pairs[i / 16][i / 2 % 8][i % 2 * 2]);
      into[i / 16][i / 2 % 8][i % 2] = {
          {low_bf16(words[0]), high_bf16(words[0]), low_bf16(words[1]), high_bf16(words[1])}};
    }
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    pdl_wait();
    const int head = block_y();
    const int patch = block_x() * kThreads + thread_index();
    Words4 query[kDim / 8];
    NYBBLE_UNROLL
    for (int m = 0; m < kDim / 8; ++m) {
      query[m] =
          load<Words4>(packed.of(PackedHeads::kQueries, head)[patch / 8].pairs[m][patch % 8]);
    }

    const float scale = score_scale(args);
    float best = kNoScore;
    float total = 0;
    float acc[kDim] = {};
    for (int first = 0; first < args.grid.count(); first += 8) {
      block_sync();
      widen(packed.of(PackedHeads::kKeys, head)[first / 8], shared.keys);
      widen(packed.of(PackedHeads::kValues, head)[first / 8], shared.values);
      block_sync();
      float weights[8] = {};
      NYBBLE_UNROLL
      for (int i = 0; i < kDim; ++i) {
        NYBBLE_UNROLL
        for (int key = 0; key < 8; ++key) {
          weights[key] += bf16_at(query[i / 8], i % 8) * shared.keys[i / 8][key][i % 8 / 4][i % 4];
        }
      }
      float top = best;
      for (const float score : weights) top = fmaxf(top, score);
      const float shrink = fast_exp2((best - top) * scale);
      best = top;
      total *= shrink;
      NYBBLE_UNROLL
      for (int key = 0; key < 8; ++key) {
        weights[key] = fast_exp2((weights[key] - top) * scale);
        if (first + key < args.grid.count()) total += weights[key];
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kDim; ++i) {
        acc[i] *= shrink;
        NYBBLE_UNROLL
        for (int key = 0; key < 8; ++key) {
          acc[i] += weights[key] * shared.values[i / 8][i % 8][key / 4][key % 4];
        }
      }
    }
    const float factor = 1 / total;
    NYBBLE_UNROLL
    for (int i = 0; i < kDim; i += 2) {
      write_pair(args, patch, head, i, acc[i] * factor, acc[i + 1] * factor);
    }
  }
};

}  // namespace

PackedHeads pack_heads(const Stream& stream, const PatchAttentionArgs& args, Workspace workspace) {
  const PackedHeads packed(workspace.data, args.shape.heads, args.grid.count());
  launch(stream, {packed.patches / 8, 3}, PackHeadsKernel{args, packed});
  return packed;
}

void patch_attention_plain(const Stream& stream, const PatchAttentionArgs& args,
                           Workspace workspace) {
  const PackedHeads packed = pack_heads(stream, args, workspace);
  launch(stream, {packed.patches / PlainPatchKernel::kThreads, args.shape.heads},
         PlainPatchKernel{args, packed});
}

}  // namespace nybble::gpu
