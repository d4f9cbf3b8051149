// Reduces the split-K partials of a block (stream_k.h), sooner than split_k_reduction.h does: with
// no fence and no counter, and shared among the workers that would otherwise be idle.
//
// A word of the exchange buffer is zero until its sum arrives, and its reader clears it again.
// Readers wait only for their near neighbours, which post without waiting, so the grid cannot
// deadlock. The order of additions is fixed.
#pragma once

#include "kernels/cuda/tma.h"
#include "kernels/gpu/common.h"
#include "kernels/gpu/stream_k.h"

namespace nybble::gpu {

// A partial is kVectors Floats4 for each lane of kWarps warps.
template <int kWarps, int kVectors>
struct SplitKExchange {
  static constexpr int kMaxSplits = 8;
  static constexpr int kUnits = kWarps * kVectors;
  static constexpr int kWorkerBytes = 2 * kUnits * 32 * sizeof(Words4);

  // Which workers reduce a block.
  struct Plan {
    int first = 0;  // worker
    int first_slot = 0;
    int splits = 0;
    int readers = 0;  // those whose ranges end in it

    Plan() = default;
    NYBBLE_DEVICE Plan(const StreamK& stream_k, int block)
        : first(stream_k.first_owner(block)),
          first_slot(stream_k.slot(first, block)),
          splits(stream_k.last_owner(block) - first + 1),
          readers(stream_k.owner((block + 1) * stream_k.depth) - first) {}
  };

  Words4* words;  // [slot][unit][lane]

  NYBBLE_DEVICE Words4* at(int slot, int unit) const {
    return words + ((slot * kUnits + unit) * 32 + thread_index() % 32);
  }

  NYBBLE_DEVICE void post(int slot, const Floats4* acc) const {
    Words4* mine = at(slot, thread_index() / 32 * kVectors);
    NYBBLE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) {
        return float_bits(acc[i][j]) != 0 ? float_bits(acc[i][j]) : 0x80000000;
      };
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(mine + i * 32),
                   "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)));
    }
  }

  // After posting. Calls finish(warp, vector, sum) for this warp's part of the plan.
  template <class Finish>
  NYBBLE_DEVICE void collect(const Plan& plan, Finish&& finish) const {
    const auto [first, first_slot, splits, readers] = plan;
    if (block_x() - first >= readers) return;
    const int stride = readers * kWarps;
    // kMaxSplits loads are in flight: the partials of one unit, or of two or four.
    const int shift = splits > 4 ? 3 : splits > 2 ? 2 : 1;

    for (int unit = (block_x() - first) * kWarps + thread_index() / 32; unit < kUnits;) {
      Words4* sources[kMaxSplits];
      NYBBLE_UNROLL
      for (int i = 0; i < kMaxSplits; ++i) {
        const int split = i - (i >> shift << shift);
        const int of = unit + (i >> shift) * stride;
        const int slot = split == 0 ? first_slot : 2 * (first + split);
        sources[i] = split < splits && of < kUnits ? at(slot, of) : nullptr;
      }
      Floats4 acc[kMaxSplits / 2];
      receive(sources, acc);
      if (shift > 1) {
        acc[0] = add(acc[0], acc[1]);
        acc[1] = add(acc[2], acc[3]);
      }
      if (shift > 2) acc[0] = add(acc[0], acc[1]);

      NYBBLE_UNROLL_BY(1)
      for (int left = kMaxSplits >> shift; left > 0 && unit < kUnits; --left, unit += stride) {
        finish(unit / kVectors, unit % kVectors, acc[0]);
        NYBBLE_UNROLL
        for (int i = 0; i < 3; ++i) acc[i] = acc[i + 1];
      }
    }
  }

 private:
  NYBBLE_DEVICE static Floats4 add(const Floats4& a, const Floats4& b) {
    return {{a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]}};
  }

  // Returns the sums of neighbouring pairs.
  NYBBLE_DEVICE static void receive(Words4* const (&sources)[kMaxSplits],
                                    Floats4 (&pairs)[kMaxSplits / 2]) {
    Words4 got[kMaxSplits] = {};
    Deadline deadline;
    for (bool missing = true; missing;) {
      NYBBLE_UNROLL
      for (int i = 0; i < kMaxSplits; ++i) {
        if (sources[i] == nullptr) continue;
        asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(got[i][0]), "=r"(got[i][1]), "=r"(got[i][2]), "=r"(got[i][3])
                     : "l"(sources[i])
                     : "memory");
      }
      missing = false;
      NYBBLE_UNROLL
      for (int i = 0; i < kMaxSplits; ++i) {
        missing |= sources[i] != nullptr &&
                   ::min(::min(got[i][0], got[i][1]), ::min(got[i][2], got[i][3])) == 0;
      }
      if (missing) deadline.trap_if_past();
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kMaxSplits; ++i) {
      if (sources[i] != nullptr) *sources[i] = {};
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kMaxSplits; ++i) {
      // A zero travels as -0, which the first addition makes +0 again.
      pairs[i / 4][i % 4] =
          0.0F + bits_float(got[i / 4 * 2][i % 4]) + bits_float(got[i / 4 * 2 + 1][i % 4]);
    }
  }
};

}  // namespace nybble::gpu
