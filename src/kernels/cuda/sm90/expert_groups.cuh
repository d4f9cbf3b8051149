// How the blocks of a grouped GEMM share out the experts. Each expert's assignments are cut into
// groups, and an item is one group times one row of tiles. Block b takes items b, b + blocks and so
// on, so that blocks which run together share a group's input in L2.
#pragma once

#include "kernels/cuda/sm80/instructions.h"
#include "ops/moe/moe.h"

namespace nybble::gpu {

struct GroupShape {
  int experts;
  int row_tiles;
  int token_bits;  // a group has at most 2^this tokens
  int blocks;
  // The routing's tiles. They are read past the L1 cache, which only a wait brings up to date.
  const volatile ExpertTile* tiles;
  int max_tiles;
  bool are_tiles;  // With so few tokens each tile is a group.
};

// In shared memory. Each array has an entry for every expert, and then the total. Where the groups
// are the tiles, they hold each tile's expert and first assignment, and its tokens.
struct ExpertGroups {
  static constexpr int kPerLane = ceil_div(kMaxExperts + 2, 32);
  static constexpr int kEntries = 32 * kPerLane;
  uint32_t first_assignment[kEntries];
  uint16_t first_group[kEntries];  // enough for 16 million assignments

  // By the whole block, which waits here for the routing unless that `is_done`.
  template <int kThreads>
  NYBBLE_DEVICE void build(const GroupShape& shape, bool is_done) {
    for (int i = thread_index(); i < kEntries; i += kThreads) first_assignment[i] = 0;
    block_sync();
    if (!is_done) pdl_wait();
    for (int i = thread_index(); i < shape.max_tiles; i += kThreads) {
      const int expert = shape.tiles[i].expert;
      const int first = shape.tiles[i].first;
      const int num_tokens = shape.tiles[i].num_tokens;
      if (shape.are_tiles) {
        first_assignment[i] = expert << 16 | first;
        first_group[i] = num_tokens;
      } else if (num_tokens > 0) {
        shared_add(&first_assignment[expert], num_tokens);
      }
    }
    block_sync();
    if (shape.are_tiles) return;
    if (thread_index() < 32) scan(shape.token_bits);
    block_sync();
  }

 private:
  // Until here, first_assignment holds each expert's count.
  NYBBLE_DEVICE void scan(int token_bits) {
    const int lane = thread_index();
    const auto groups_of = [&](int count) { return (count + (1 << token_bits) - 1) >> token_bits; };
    int counts[kPerLane];
    int mine[2] = {};  // assignments and groups
    NYBBLE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      counts[i] = first_assignment[lane * kPerLane + i];
      mine[0] += counts[i];
      mine[1] += groups_of(counts[i]);
    }
    int assignment = lane_running_sum(mine[0]) - mine[0];
    int group = lane_running_sum(mine[1]) - mine[1];
    NYBBLE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      first_assignment[lane * kPerLane + i] = assignment;
      first_group[lane * kPerLane + i] = group;
      assignment += counts[i];
      group += groups_of(counts[i]);
    }
  }
};

struct GroupItem {
  int stacked_tile;  // its row of tiles, counted through the experts
  uint32_t tile_and_expert;
  int first;  // assignment
  int count;  // 0 after the block's last item

  static constexpr int kBits = 10;  // of an expert's number, and of a count
  static_assert(kMaxExperts < 1 << kBits);

  NYBBLE_DEVICE int row_tile() const { return static_cast<int>(tile_and_expert >> kBits); }
  NYBBLE_DEVICE int expert() const { return static_cast<int>(tile_and_expert % (1 << kBits)); }
};

// A warp's walk over its block's items. Each lane finds one of the next 32.
class GroupWalk {
 public:
  // `places` are PackedWeight::expert_places.
  NYBBLE_DEVICE GroupWalk(const ExpertGroups& groups, const GroupShape& shape,
                          const int32_t* places)
      : groups_(groups), shape_(shape), places_(places) {}

  NYBBLE_DEVICE GroupItem next() {
    if (turn_ % 32 == 0) find((turn_ + thread_index() % 32) * shape_.blocks + block_x());
    const int lane = turn_++ % 32;
    const uint32_t packed = shuffle(packed_, lane);
    return {shuffle(stacked_tile_, lane), packed >> GroupItem::kBits, shuffle(first_, lane),
            static_cast<int>(packed % (1 << GroupItem::kBits))};
  }

 private:
  NYBBLE_DEVICE void find(int item) {
    const int group = item / shape_.row_tiles;
    const int row_tile = item - group * shape_.row_tiles;
    packed_ = 0;
    if (shape_.are_tiles) {
      if (group >= shape_.max_tiles) return;
      const int both = groups_.first_assignment[group];
      return set(both >> 16, row_tile, both & 0xFFFF, groups_.first_group[group]);
    }
    if (group >= groups_.first_group[shape_.experts]) return;
    int expert = 0;
    NYBBLE_UNROLL_BY(1)
    for (int stride = kMaxExperts; stride > 0; stride /= 2) {
      if (groups_.first_group[min(expert + stride, shape_.experts)] <= group) expert += stride;
    }
    // Large groups are about equal, since a small one would take as long to dequantize.
    const int begin = groups_.first_assignment[expert];
    const int count = groups_.first_assignment[expert + 1] - begin;
    const int num_groups = groups_.first_group[expert + 1] - groups_.first_group[expert];
    const int each = min(round_up(ceil_div(count, num_groups), 32), 1 << shape_.token_bits);
    const int before = (group - groups_.first_group[expert]) * each;
    set(expert, row_tile, begin + before, min(each, count - before));
  }

  NYBBLE_DEVICE void set(int expert, int row_tile, int first, int count) {
    stacked_tile_ = place_of_expert(places_, expert) * shape_.row_tiles + row_tile;
    first_ = first;
    packed_ =
        (static_cast<uint32_t>(row_tile) << GroupItem::kBits | expert) << GroupItem::kBits | count;
  }

  const ExpertGroups& groups_;
  const GroupShape& shape_;
  const int32_t* places_;
  int turn_ = 0;
  int stacked_tile_ = 0;
  int first_ = 0;
  uint32_t packed_ = 0;  // the row of tiles, the expert and the count
};

}  // namespace nybble::gpu
