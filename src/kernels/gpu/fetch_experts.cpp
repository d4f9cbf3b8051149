// Brings a layer's missing experts from host memory. One block decides where they go, and then the
// whole device copies them, with enough loads in flight to fill the bus.
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/top_k.h"

namespace nybble::gpu {
namespace {

// A thread stands for one expert, and also for one entry of the cache.
struct PlaceExpertsKernel {
  static constexpr int kThreads = kMaxExperts;
  static constexpr int kWaves = kThreads / kWaveLanes;
  struct Shared {
    uint32_t uses[kThreads];    // by expert
    Words4 ages[kThreads / 4];  // by entry; 0 where it is in use
    int wave_totals[kWaves];
    ExpertFetches::Fetch fetches[kThreads];
  };

  FetchExpertsArgs args;
  ExpertFetches* list;

  NYBBLE_DEVICE void mark_used(Shared& shared) const {
    for (int token = shuffle(thread_index() / kWaveLanes, 0); token < args.num_tokens;
         token += kWaves) {
      const float* logits = row_of(args.logits, token, args.stride);
      const Choice choice =
          choose_held_experts</*kWeighs=*/false>(args.shape, logits, args.bias, 1);
      if (thread_index() % kWaveLanes < args.shape.top_k && choice.expert < args.shape.routed)
        shared_add(&shared.uses[choice.expert], 1);
    }
    block_sync();
  }

  // How many entries would give way before this thread's.
  NYBBLE_DEVICE int rank_by_age(const Shared& shared, uint32_t age) const {
    int rank = 0;
    NYBBLE_UNROLL_BY(4)
    for (int first = 0; first < args.capacity; first += 4) {
      const Words4 others = shared.ages[first / 4];
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i)
        rank += others[i] + (first + i < thread_index() ? 1 : 0) > age ? 1 : 0;
    }
    return rank;
  }

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const int index = thread_index();
    shared.uses[index] = 0;
    block_sync();
    pdl_wait();
    const int place = args.places[min(index, args.shape.routed - 1)];
    CachedExpert entry = args.cache[min(index, args.capacity - 1)];
    const ExpertCounts counts = *args.counts;
    mark_used(shared);

    const bool is_entry = index < args.capacity;
    entry.age =
        !is_entry || shared.uses[entry.expert] != 0 ? 0 : min(entry.age + 1, CachedExpert::kMaxAge);
    shared.ages[index / 4][index % 4] = entry.age;
    // Used experts count in the high half, and missing ones in the low.
    const bool is_missing = shared.uses[index] != 0 && place < args.first_cached;
    const int mine = (shared.uses[index] != 0 ? 1 << 16 : 0) + (is_missing ? 1 : 0);
    int before = lane_running_sum(mine);
    if (index % kWaveLanes == kWaveLanes - 1) shared.wave_totals[index / kWaveLanes] = before;
    block_sync();
    int all = 0;
    NYBBLE_UNROLL
    for (int wave = 0; wave < kWaves; ++wave) {
      all += shared.wave_totals[wave];
      before += wave < index / kWaveLanes ? shared.wave_totals[wave] : 0;
    }
    const int missing = all & 0xFFFF;
    if (is_missing) shared.fetches[(before - mine) & 0xFFFF] = {index, place};
    block_sync();

    const int rank = missing > 0 && entry.age > 0 ? rank_by_age(shared, entry.age) : missing;
    if (rank < missing) {
      args.places[entry.expert] = args.first_spare + entry.expert;
      entry = {shared.fetches[rank].expert, 0};
      args.places[entry.expert] = shared.fetches[rank].place = args.first_cached + index;
    }
    if (is_entry) args.cache[index] = entry;
    block_sync();
    if (index < missing) list->fetches[index] = shared.fetches[index];
    if (index != 0) return;
    list->count = missing;
    *args.counts = {counts.used + (all >> 16), counts.fetched + missing};
  }
};

struct CopyExpertsKernel {
  static constexpr int kThreads = 256;
  static constexpr int kAtOnce = 4;
  static constexpr int kChunkBytes = kThreads * kAtOnce * sizeof(Words4);
  using Shared = NoShared;

  FetchExpertsArgs args;
  const ExpertFetches* list;
  int chunks;  // of one expert, through its arrays
  int blocks;

  NYBBLE_ANYWHERE static int chunks_of(const ExpertArray& array) {
    return static_cast<int>(ceil_div(array.bytes, kChunkBytes));
  }

  NYBBLE_DEVICE void copy(const ExpertFetches::Fetch& fetch, int chunk) const {
    int array = 0;
    for (; chunk >= chunks_of(args.arrays[array]); ++array) chunk -= chunks_of(args.arrays[array]);
    const size_t bytes = args.arrays[array].bytes;
    const auto* from =
        reinterpret_cast<const Words4*>(args.arrays[array].host + fetch.expert * bytes);
    auto* to = reinterpret_cast<Words4*>(args.arrays[array].device + fetch.place * bytes);
    const auto end = static_cast<int>(bytes / sizeof(Words4));
    const int first = chunk * kThreads * kAtOnce + thread_index();
    Words4 vectors[kAtOnce];
    NYBBLE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      vectors[i] = load<Words4>(from + min(first + i * kThreads, end - 1));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * kThreads < end) store(to + first + i * kThreads, vectors[i]);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const int items = list->count * chunks;
    for (int item = block_x(); item < items; item += blocks) {
      copy(list->fetches[item / chunks], item % chunks);
    }
  }
};

}  // namespace

void fetch_experts(const Stream& stream, const FetchExpertsArgs& args, Workspace workspace) {
  auto* list = static_cast<ExpertFetches*>(workspace.data);
  int chunks = 0;
  for (int i = 0; i < args.num_arrays; ++i) chunks += CopyExpertsKernel::chunks_of(args.arrays[i]);
  // The bus needs about 100 KB in flight, and further requests would only wait.
  const int blocks = min(stream.num_sms, 64);
  launch(stream, {1}, PlaceExpertsKernel{args, list});
  launch(stream, {blocks}, CopyExpertsKernel{args, list, chunks, blocks});
}

}  // namespace nybble::gpu
