// The operations by which the ranks of a model exchange results. Every rank launches the same ones
// in the same order, and gets the same bits from each.
#pragma once

#include "base/shard.h"
#include "ops/linear/linear.h"
#include "ops/norm/norm.h"

namespace nybble {

struct Communicator;

// sum[t] = the ranks' branch[t], added in rank order. A GPU rounds each to BF16 first. With a
// residual, the sum is added to it, and otherwise it takes the branch's place.
struct AllReduceArgs {
  static constexpr std::string_view kOp = "all_reduce";
  Communicator* peers;  // host pointer; null for a rank that is alone
  void* branch;
  OutputType dtype;    // of the branch
  float* residual;     // or null
  bool clears_branch;  // as in AddNormArgs; only for an FP32 branch and a residual
  int num_tokens;
  int width;  // a multiple of 8
  int stride;
  // Of the new residual, with no gather. Its `out` is null unless the kernel declares that fusion.
  NormArgs norm{};
};

struct AllReduceProblem {
  using Args = AllReduceArgs;
  int width = 0;
  int ranks = 1;
  bool clears_branch = false;

  std::string key() const { return std::to_string(width) + "x" + std::to_string(ranks); }
  bool operator==(const AllReduceProblem&) const = default;
};

// In place: each rank has written its own columns of x, and gets those of the others. A rank that
// is alone gets zeros.
struct AllGatherArgs {
  static constexpr std::string_view kOp = "all_gather";
  Communicator* peers;  // as above
  float* x;
  int num_tokens;
  int width;
  int stride;
  Shard shard;
  int unit;  // Rank r has the columns Shard::part_of(width, unit).

  Slice columns_of(int rank) const { return Shard{rank, shard.size}.part_of(width, unit); }
};
using AllGatherProblem = WidthProblem<AllGatherArgs>;

namespace reference {

// The residual or the branch afterwards, from each rank's arguments. A `spread` here is the sum of
// the branches' sizes.
std::vector<Sum> all_reduce(std::span<const AllReduceArgs> ranks);

}  // namespace reference
}  // namespace nybble
