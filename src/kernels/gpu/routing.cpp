// Sends tokens to experts, and adds up what comes back.
//
// A block routes a chunk of 32 tokens, and notes each expert's tokens as the bits of a word.
// Counting those bits sorts the assignments, with no atomics in device memory and in the same order
// every time. One chunk, which most decode steps are, takes one launch, and more take two.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/epilogue.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/top_k.h"

namespace nybble::gpu {
namespace {

// kPlain is for a softmax over experts that are all here. The other kinds would cost it a tenth.
template <bool kPlain>
struct RouteKernel {
  static constexpr int kThreads = 1024;
  static constexpr int kWaves = kThreads / kWaveLanes;
  static_assert(kMaxExperts < kThreads);
  static_assert(kRouteChunk * (kMaxTopK + 1) <= kThreads);
  struct Shared {
    uint32_t members[kThreads];  // by expert, the chunk's tokens
    int starts[kThreads];        // by expert, the place of the chunk's first
    int wave_totals[2][kWaves];
    int experts[kRouteChunk * (kMaxTopK + 1)];  // [token, slot]
  };

  RouteArgs args;
  uint32_t* members;  // [chunks, bins]. Between two launches, inverse_permutation holds the experts
  int chunks;
  bool chooses;
  bool sorts;
  int max_tiles = args.shape.max_tiles(args.num_tokens);
  int bins = route_bins(args.shape);
  Divisor by_slots = Divisor(args.shape.slots());

  // By a wave.
  NYBBLE_DEVICE void choose(Shared& shared, int token) const {
    const int slots = args.shape.slots();
    const int lane = thread_index() % kWaveLanes;
    const int row = block_x() * kRouteChunk + token;
    const float* logits = row_of(args.logits, row, args.stride);
    const Choice choice = kPlain ? choose_experts(args.shape, logits)
                                 : choose_held_experts(args.shape, logits, args.bias, args.scale);
    if (lane >= slots) return;
    args.topk_weights[row * slots + lane] = choice.weight;
    shared.experts[token * slots + lane] = choice.expert;
    shared_add(&shared.members[choice.expert], is_foreign(choice.expert) ? 1U : 1U << token);
  }

  // A token may have several experts of other ranks, so their bin holds a count in place of bits.
  NYBBLE_DEVICE bool is_foreign(int bin) const { return !kPlain && bin == args.shape.experts(); }
  NYBBLE_DEVICE int size_of(int bin, uint32_t word) const {
    return is_foreign(bin) ? static_cast<int>(word) : count_ones(word);
  }

  // By the whole block: the chunk's assignments to those experts before this thread's.
  NYBBLE_DEVICE int foreign_before(Shared& shared, int assignments) const {
    const int own =
        thread_index() < assignments && is_foreign(shared.experts[thread_index()]) ? 1 : 0;
    const int wave = thread_index() / kWaveLanes;
    int count = lane_running_sum(own);
    if (thread_index() % kWaveLanes == kWaveLanes - 1) shared.wave_totals[0][wave] = count;
    block_sync();
    for (int earlier = 0; earlier < wave; ++earlier) count += shared.wave_totals[0][earlier];
    return count - own;
  }

  // The sums of `values` over the threads before this one, and over all. Only the waves that have
  // experts take part.
  NYBBLE_DEVICE void scan(Shared& shared, const int (&values)[2], int (&before)[2],
                          int (&all)[2]) const {
    const int lane = thread_index() % kWaveLanes;
    const int wave = thread_index() / kWaveLanes;
    NYBBLE_UNROLL
    for (int i = 0; i < 2 && wave < expert_waves(); ++i) {
      const int sum = lane_running_sum(values[i]);
      if (lane == kWaveLanes - 1) shared.wave_totals[i][wave] = sum;
      before[i] = sum - values[i];
    }
    block_sync();
    NYBBLE_UNROLL
    for (int i = 0; i < 2 && wave < expert_waves(); ++i) {
      const int total = lane < expert_waves() ? shared.wave_totals[i][lane] : 0;
      const int sum = lane_running_sum(total);
      before[i] += shuffle(sum - total, wave);
      all[i] = shuffle(sum, kWaveLanes - 1);
    }
  }

  NYBBLE_DEVICE int expert_waves() const { return ceil_div(bins, kWaveLanes); }

  // A thread per expert, and then one per assignment.
  NYBBLE_DEVICE void sort(Shared& shared, int assignments) const {
    const int expert = thread_index();
    const int experts = args.shape.experts();
    int count = 0;
    int earlier = 0;
    if (chunks == 1) {
      count = size_of(expert, shared.members[expert]);
    } else if (expert < bins) {
      NYBBLE_UNROLL_BY(8)
      for (int chunk = 0; chunk < chunks; ++chunk) {
        const int in_chunk = size_of(expert, members[chunk * bins + expert]);
        count += in_chunk;
        earlier += chunk < block_x() ? in_chunk : 0;
      }
    }
    int before[2] = {};
    int all[2] = {};
    scan(shared, {count, expert < experts ? ceil_div(count, kExpertTileTokens) : 0}, before, all);
    shared.starts[expert] = before[0] + earlier;
    if (block_x() == 0 && expert < experts) {
      ExpertTile* m_tile = args.expert_tiles + before[1];
      NYBBLE_UNROLL_BY(1)
      for (int done = 0; done < count; done += kExpertTileTokens) {
        *m_tile++ = {expert, before[0] + done, min(kExpertTileTokens, count - done)};
      }
      NYBBLE_UNROLL_BY(1)
      for (int i = all[1] + expert; i < max_tiles; i += experts) args.expert_tiles[i] = {};
    }
    block_sync();

    const int foreign = !kPlain && bins > experts ? foreign_before(shared, assignments) : 0;
    if (thread_index() >= assignments) return;
    const int token = by_slots.divide(thread_index());
    const int chosen = shared.experts[thread_index()];
    const int place =
        shared.starts[chosen] +
        (is_foreign(chosen) ? foreign : count_ones(shared.members[chosen] & ((1U << token) - 1)));
    chunk_permutation()[thread_index()] = place;
    args.sorted_token_ids[place] = block_x() * kRouteChunk + token;
  }

  NYBBLE_DEVICE int32_t* chunk_permutation() const {
    return args.inverse_permutation + block_x() * kRouteChunk * args.shape.slots();
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int tokens = min(kRouteChunk, args.num_tokens - block_x() * kRouteChunk);
    const int assignments = tokens * args.shape.slots();
    const int index = thread_index();
    shared.members[index] = 0;
    block_sync();
    pdl_wait();

    if (chooses) {
      NYBBLE_UNROLL
      for (int first = 0; first < kRouteChunk; first += kWaves) {
        if (const int token = first + shuffle(index / kWaveLanes, 0); token < tokens)
          choose(shared, token);
      }
    } else {
      if (index < bins) shared.members[index] = members[block_x() * bins + index];
      if (index < assignments) shared.experts[index] = chunk_permutation()[index];
    }
    block_sync();
    if (sorts) return sort(shared, assignments);
    if (index < bins) members[block_x() * bins + index] = shared.members[index];
    if (index < assignments) chunk_permutation()[index] = shared.experts[index];
  }
};

// A thread per token and eight columns.
struct CombineKernel {
  static constexpr int kThreads = 64;
  static constexpr int kAtOnce = 9;  // slots whose loads overlap
  using Shared = NoShared;

  CombineArgs args;
  bool is_routed;  // before the last kernel

  // Those of slots from `first` on, a lane each. They are read past the L1 cache, which only a wait
  // brings up to date.
  struct Slots {
    float weights[kAtOnce];
    uint32_t offsets[kAtOnce];  // of this thread's outputs, in vectors
  };
  NYBBLE_DEVICE Slots fetch(int first, int col) const {
    const volatile float* weights = args.topk_weights;
    const volatile int32_t* rows = args.inverse_permutation;
    const int count = args.shape.slots();
    const int slot = first + min(thread_index() % kWaveLanes, kAtOnce - 1);
    const int index = block_x() * count + min(slot, count - 1);
    const float weight = slot < count ? weights[index] : 0.0F;
    const uint32_t offset = static_cast<uint32_t>(rows[index]) * (args.stride / 8);
    Slots slots;
    NYBBLE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      slots.weights[i] = shuffle(weight, i);
      slots.offsets[i] = shuffle(offset, i) + col / 8;
      compute_now(slots.offsets[i]);
    }
    return slots;
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int column = (block_y() * kThreads + thread_index()) * 8;
    const int col = column < args.width ? column : 0;
    const float* residual = row_of(args.residual, block_x(), args.stride) + col;
    const auto* vectors = reinterpret_cast<const Words4*>(args.outputs);
    if (!is_routed) pdl_wait();
    Slots slots = fetch(0, col);
    pinned_wait();
    const Floats4 before[2] = {load<Floats4>(residual), load<Floats4>(residual + 4)};
    float sums[8] = {};
    NYBBLE_UNROLL_BY(1)
    for (int next = kAtOnce;; next += kAtOnce) {
      Words4 outputs[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        outputs[i] = slots.weights[i] != 0 ? vectors[slots.offsets[i]] : Words4{};
      }
      NYBBLE_UNROLL
      for (int i = 0; i < 8 * kAtOnce; ++i) {
        sums[i % 8] += slots.weights[i / 8] * bf16_at(outputs[i / 8], i % 8);
      }
      if (next >= args.shape.slots()) break;
      slots = fetch(next, col);
    }
    NYBBLE_UNROLL
    for (int j = 0; j < 8; ++j) sums[j] += before[j / 4][j % 4];
    const EpilogueWriter writer{args.residual, args.stride, args.num_tokens, args.width,
                                kF32Output};
    if (column < args.width) writer.write_columns(block_x(), col, sums, true);
  }
};

template <class Kernel>
void launch_route(const Stream& stream, const RouteArgs& args, Workspace workspace) {
  const int chunks = ceil_div(args.num_tokens, kRouteChunk);
  auto* members = static_cast<uint32_t*>(workspace.data);
  launch(stream, {chunks}, Kernel{args, members, chunks, true, chunks == 1});
  if (chunks > 1) launch(stream, {chunks}, Kernel{args, members, chunks, false, true});
}

}  // namespace

void route(const Stream& stream, const RouteArgs& args, Workspace workspace) {
  const bool is_plain = !args.shape.sigmoid && !args.shape.is_partial();
  (is_plain ? launch_route<RouteKernel<true>> : launch_route<RouteKernel<false>>)(stream, args,
                                                                                  workspace);
}

void combine(const Stream& stream, const CombineArgs& args, Workspace /*workspace*/) {
  launch(stream, {args.num_tokens, ceil_div(args.width, 8 * CombineKernel::kThreads)},
         CombineKernel{args, stream.released_late});
}

}  // namespace nybble::gpu
