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
};

// In shared memory. Each array has an entry for every expert, and then the total.
struct ExpertGroups {
  static constexpr int kPerLane = ceil_div(kMaxExperts + 2, 32);
  uint32_t first_assignment[32 * kPerLane];
  uint16_t first_group[32 * kPerLane];  // enough for 16 million assignments

  // By the whole block, which waits here for the routing.
  template <int kThreads>
  NYBBLE_DEVICE void build(const ExpertTile* tiles, int count, int token_bits) {
    for (int i = thread_index(); i < 32 * kPerLane; i += kThreads) first_assignment[i] = 0;
    block_sync();
    pdl_wait();
    for (int i = thread_index(); i < count; i += kThreads) {
      const ExpertTile tile = tiles[i];
      if (tile.num_tokens > 0) shared_add(&first_assignment[tile.expert], tile.num_tokens);
    }
    block_sync();
    if (thread_index() < 32) scan(token_bits);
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
  int row_tile;
  int first;  // assignment
  int count;  // 0 after the block's last item
};

// A warp's walk over its block's items. Each lane finds one of the next 32.
class GroupWalk {
 public:
  NYBBLE_DEVICE GroupWalk(const ExpertGroups& groups, const GroupShape& shape)
      : groups_(groups), shape_(shape) {}

  NYBBLE_DEVICE GroupItem next() {
    if (turn_ % 32 == 0) find((turn_ + thread_index() % 32) * shape_.blocks + block_x());
    const int lane = turn_++ % 32;
    const int both = shuffle(row_tile_and_count_, lane);
    return {shuffle(stacked_tile_, lane), both >> 16, shuffle(first_, lane), both & 0xFFFF};
  }

 private:
  NYBBLE_DEVICE void find(int item) {
    const int group = item / shape_.row_tiles;
    row_tile_and_count_ = 0;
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
    const int row_tile = item - group * shape_.row_tiles;
    stacked_tile_ = expert * shape_.row_tiles + row_tile;
    first_ = begin + before;
    row_tile_and_count_ = row_tile << 16 | min(each, count - before);
  }

  const ExpertGroups& groups_;
  const GroupShape& shape_;
  int turn_ = 0;
  int stacked_tile_ = 0;
  int first_ = 0;
  int row_tile_and_count_ = 0;
};

}  // namespace nybble::gpu
