// Reduces the split-K partials of a block (stream_k.h), sooner than split_k_reduction.h does: with
// no fence and no counter, and shared among the workers that would otherwise be idle.
//
// A word of the exchange buffer is zero until its sum arrives, and its reader clears it again.
// Readers wait only for earlier workers and near neighbours, which post without waiting, so the
// grid cannot deadlock. The order of additions is fixed.
#pragma once

#include "kernels/cuda/sm80/instructions.h"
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

  // A worker's part in reducing a block: vectors `rank`, rank + readers and so on.
  struct Plan {
    int first_slot = 0;
    int second_slot = 0;  // the others follow, two apart
    int splits = 0;
    int rank = kVectors;
    int readers = 1;

    Plan() = default;
    NYBBLE_DEVICE Plan(const StreamK& stream_k, int block) {
      const int first = stream_k.first_owner(block);
      first_slot = stream_k.slot(first, block);
      second_slot = 2 * (first + 1);
      splits = stream_k.last_owner(block) - first + 1;
      if (stream_k.helpers > 0) {
        readers = stream_k.helpers;
        if (splits > 1) rank = (block_x() - stream_k.split_workers) % readers;
      } else {
        readers = stream_k.owner((block + 1) * stream_k.depth) - first;  // whose ranges end in it
        rank = block_x() - first < readers ? block_x() - first : kVectors;
      }
    }

    NYBBLE_DEVICE void compute_now() {
      for (int* each : {&first_slot, &second_slot, &splits, &rank, &readers})
        gpu::compute_now(*each);
    }
  };

  Words4* words;  // [slot][unit][lane]

  NYBBLE_DEVICE Words4* at(int slot, int unit) const {
    return words + ((slot * kUnits + unit) * 32 + thread_index() % 32);
  }

  NYBBLE_DEVICE void post(int slot, const Floats4* acc) const {
    Words4* mine = at(slot, thread_index() / 32 * kVectors);
    NYBBLE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const auto word = [&](int j) { return posted_bits(acc[i][j]); };
      asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(mine + i * 32),
                   "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3)));
    }
  }

  // After posting. Calls finish(vector, sum) for this warp's rows.
  template <class Finish>
  NYBBLE_DEVICE void collect(const Plan& plan, Finish&& finish) const {
    if (kVectors > 2 && plan.splits <= kMaxSplits / 2) {
      return collect<kMaxSplits / 2, (kVectors > 4 ? 3 : 2)>(plan, finish);
    }
    collect<kMaxSplits, 1>(plan, finish);
  }

 private:
  // Up to kSplits partials of kAtOnce vectors are in flight.
  template <int kSplits, int kAtOnce, class Finish>
  NYBBLE_DEVICE void collect(const Plan& plan, Finish& finish) const {
    NYBBLE_UNROLL_BY(1)
    for (int first = plan.rank; first < kVectors; first += kAtOnce * plan.readers) {
      const auto vector = [&](int n) { return first + n * plan.readers; };
      // Calls visit(n, split, address) for each that exists.
      const auto for_each = [&](auto&& visit) {
        NYBBLE_UNROLL
        for (int n = 0; n < kAtOnce; ++n) {
          const int unit = thread_index() / 32 * kVectors + vector(n);
          const int splits = vector(n) < kVectors ? plan.splits : 0;
          NYBBLE_UNROLL
          for (int split = 0; split < kSplits; ++split) {
            if (split >= splits) continue;
            visit(n, split,
                  split == 0 ? at(plan.first_slot, unit)
                             : at(plan.second_slot, unit) + 2 * (split - 1) * kUnits * 32);
          }
        }
      };
      Words4 got[kAtOnce][kSplits];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce * kSplits * 4; ++i)
        got[i / 4 / kSplits][i / 4 % kSplits][i % 4] = kPostedZero;
      for (Deadline deadline;; deadline.trap_if_past()) {
        for_each([&](int n, int split, const Words4* source) { receive(source, got[n][split]); });
        uint32_t least = kPostedZero;
        NYBBLE_UNROLL
        for (int i = 0; i < kAtOnce * kSplits * 4; ++i) {
          least = ::min(least, got[i / 4 / kSplits][i / 4 % kSplits][i % 4]);
        }
        if (least != 0) break;
      }
      NYBBLE_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        Floats4 sum = {};
        NYBBLE_UNROLL
        for (int i = 0; i < kSplits * 4; ++i) sum[i % 4] += bits_float(got[n][i / 4][i % 4]);
        if (vector(n) < kVectors) finish(vector(n), sum);
      }
      for_each([](int /*n*/, int /*split*/, Words4* source) { *source = {}; });
    }
  }

  NYBBLE_DEVICE static void receive(const Words4* source, Words4& got) {
    asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(got[0]), "=r"(got[1]), "=r"(got[2]), "=r"(got[3])
                 : "l"(source)
                 : "memory");
  }
};

}  // namespace nybble::gpu
