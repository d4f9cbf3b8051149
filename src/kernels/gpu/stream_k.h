// Shares the blocks of a matrix product out evenly among workers. A block is `depth` steps of k.
//
// Blocks go round-robin, whole, so that the workers move through k together and share operands in
// L2. The blocks that would leave a last round part empty are laid end to end instead and cut into
// equal runs. Those come first, so that adding up their pieces overlaps with the rest.
#pragma once

#include <algorithm>

#include "base/numbers.h"

namespace nybble::gpu {

struct Piece {
  int block;
  int begin;  // steps
  int end;
};

struct StreamK {
  int blocks;
  int depth;
  int workers;
  int cut_blocks;   // blocks [0, cut_blocks) are cut
  int cut_workers;  // among workers [0, cut_workers)

  // A block falls into at most `most_pieces`, which is 3 or more. Adding them up takes as long as
  // `adding_steps` do, so a round that is nearly full, or short, stays whole.
  StreamK(int blocks, int depth, int num_sms, int most_pieces, int adding_steps = 0)
      : blocks(blocks), depth(depth) {
    constexpr int kMinSteps = 2;
    cut_blocks = blocks % num_sms;
    if ((num_sms - cut_blocks) * depth < adding_steps * num_sms) cut_blocks = 0;
    cut_workers = std::min(
        {num_sms, cut_blocks * most_pieces, std::max(cut_blocks, cut_blocks * depth / kMinSteps)});
    // Runs that do not start with a block cut it once more.
    if (cut_workers < cut_blocks * most_pieces) {
      cut_workers = std::min(cut_workers, cut_blocks * (most_pieces - 1));
    }
    workers = blocks > cut_blocks ? std::min(blocks, num_sms) : cut_workers;
  }

  // The first step of a worker's run, counted through the cut blocks.
  NYBBLE_ANYWHERE int run_begin(int worker) const {
    return worker * cut_blocks * depth / cut_workers;
  }
  NYBBLE_ANYWHERE int owner(int step) const {
    return ((step + 1) * cut_workers - 1) / (cut_blocks * depth);
  }
  NYBBLE_ANYWHERE int first_owner(int block) const { return owner(block * depth); }
  NYBBLE_ANYWHERE int last_owner(int block) const { return owner((block + 1) * depth - 1); }
  // Only the first and the last piece of a run can be part of a block, so a worker has two slots.
  NYBBLE_ANYWHERE int slot(int worker, int block) const {
    return 2 * worker + (run_begin(worker) < block * depth ? 1 : 0);
  }
};

struct BlockPlace {
  int row_block;
  int token_block;
};

// Blocks that run at the same time cover a band of blocks of tokens, and so few enough rows of both
// operands for L2 to hold what they share.
NYBBLE_ANYWHERE BlockPlace place_in_bands(int block, int row_blocks, int token_blocks, int band) {
  if (token_blocks == 1) return {block, 0};
  const int first = block / (band * row_blocks) * band;
  const int width = token_blocks - first < band ? token_blocks - first : band;
  const int in_band = block - first * row_blocks;
  return {in_band / width, first + in_band % width};
}

// One worker's pieces, in order.
class PieceWalk {
 public:
  NYBBLE_ANYWHERE PieceWalk(const StreamK& plan, int worker)
      : plan_(plan), whole_(plan.cut_blocks + worker) {
    if (worker < plan.cut_workers) {
      step_ = plan.run_begin(worker);
      run_end_ = plan.run_begin(worker + 1);
    }
  }

  NYBBLE_ANYWHERE bool next(Piece& piece) {
    if (step_ < run_end_) {
      piece.block = step_ / plan_.depth;
      piece.begin = step_ % plan_.depth;
      const int wanted = piece.begin + run_end_ - step_;
      piece.end = wanted < plan_.depth ? wanted : plan_.depth;
      step_ += piece.end - piece.begin;
      return true;
    }
    piece = {whole_, 0, plan_.depth};
    whole_ += plan_.workers;
    return piece.block < plan_.blocks;
  }

 private:
  const StreamK& plan_;
  int whole_;
  int step_ = 0;
  int run_end_ = 0;
};

}  // namespace nybble::gpu
