// Stream-K: divides the output blocks of a GEMM evenly among workers. A block is `depth` steps of
// k.
//
// Blocks go round-robin, whole, so that the workers move through k together and share operands in
// L2. The blocks that would leave a last round part empty are laid end to end instead and split
// along K into equal ranges. Those come first, so that reducing their partials overlaps with the
// rest.
#pragma once

#include <algorithm>

#include "base/numbers.h"

namespace nybble::gpu {

struct Work {
  int block;
  int begin;  // steps
  int end;
};

struct StreamK {
  int blocks;
  int depth;
  int workers;
  int split_blocks;   // blocks [0, split_blocks) are split along K
  int split_workers;  // among workers [0, split_workers)
  // Where enough workers have no range, and so end first, this many of them reduce each split
  // block.
  int helpers = 0;

  // A block has at most `max_splits` partials, which is 3 or more. Reducing them takes as long as
  // `adding_steps` do, so a round that is nearly full, or short, stays whole.
  StreamK(int blocks, int depth, int num_sms, int max_splits, int adding_steps = 0)
      : blocks(blocks), depth(depth) {
    constexpr int kMinSteps = 2;
    split_blocks = blocks % num_sms;
    if ((num_sms - split_blocks) * depth < adding_steps * num_sms) split_blocks = 0;
    split_workers = std::min({num_sms, split_blocks * max_splits,
                              std::max(split_blocks, split_blocks * depth / kMinSteps)});
    // Ranges that do not start with a block split it once more.
    if (split_workers < split_blocks * max_splits) {
      split_workers = std::min(split_workers, split_blocks * (max_splits - 1));
    }
    workers = blocks > split_blocks ? std::min(blocks, num_sms) : split_workers;
    if (split_blocks > 0) helpers = (workers - split_workers) / split_blocks;
  }

  // The split block that a worker helps to reduce after its last whole one, or a negative number.
  NYBBLE_ANYWHERE int helped_block(int worker) const {
    const int index = worker - split_workers;
    return index >= 0 && index < helpers * split_blocks ? index / helpers : -1;
  }

  // The first step of a worker's range, counted through the split blocks.
  NYBBLE_ANYWHERE int range_begin(int worker) const {
    return worker * split_blocks * depth / split_workers;
  }
  NYBBLE_ANYWHERE int owner(int step) const {
    return ((step + 1) * split_workers - 1) / (split_blocks * depth);
  }
  NYBBLE_ANYWHERE int first_owner(int block) const { return owner(block * depth); }
  NYBBLE_ANYWHERE int last_owner(int block) const { return owner((block + 1) * depth - 1); }
  // Only the first and the last work item of a range can be part of a block, so a worker has two
  // slots.
  NYBBLE_ANYWHERE int slot(int worker, int block) const {
    return 2 * worker + (range_begin(worker) < block * depth ? 1 : 0);
  }
};

struct BlockCoord {
  int row_block;
  int token_block;
};

// Blocks that run at the same time cover `group` blocks of tokens, and so few enough rows of both
// operands for L2 to hold what they share.
NYBBLE_ANYWHERE BlockCoord place_swizzled(int block, int row_blocks, int token_blocks, int group) {
  if (token_blocks == 1) return {block, 0};
  const int first = block / (group * row_blocks) * group;
  const int width = token_blocks - first < group ? token_blocks - first : group;
  const int in_group = block - first * row_blocks;
  return {in_group / width, first + in_group % width};
}

// One worker's work items, in order.
class WorkIterator {
 public:
  NYBBLE_ANYWHERE WorkIterator(const StreamK& plan, int worker)
      : plan_(plan), whole_(plan.split_blocks + worker) {
    if (worker < plan.split_workers) {
      step_ = plan.range_begin(worker);
      range_end_ = plan.range_begin(worker + 1);
    }
  }

  NYBBLE_ANYWHERE bool next(Work& work) {
    if (step_ < range_end_) {
      work.block = step_ / plan_.depth;
      work.begin = step_ % plan_.depth;
      const int wanted = work.begin + range_end_ - step_;
      work.end = wanted < plan_.depth ? wanted : plan_.depth;
      step_ += work.end - work.begin;
      return true;
    }
    work = {whole_, 0, plan_.depth};
    whole_ += plan_.workers;
    return work.block < plan_.blocks;
  }

 private:
  const StreamK& plan_;
  int whole_;
  int step_ = 0;
  int range_end_ = 0;
};

}  // namespace nybble::gpu
