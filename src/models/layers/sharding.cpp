#include "models/layers/sharding.h"

#include <numeric>

#include "base/error.h"
#include "checkpoint/slicing.h"

namespace nybble {

HeadShare share_heads(const Graph& g, const std::string& module, int heads, int key_heads) {
  const auto [rank, size] = g.shard();
  const int group = heads / key_heads;
  if (key_heads >= size) {
    const Slice keys = g.shard().part_of(key_heads);
    return {keys.times(group), keys};
  }
  if (ceil_div(size, key_heads) > group) {
    fail("{} has {} head{} to share, too few for {} ranks; use a smaller --tensor-parallel-size",
         module, heads, heads == 1 ? "" : "s", size);
  }
  const int key = rank * key_heads / size;
  const int first_rank = ceil_div(key * size, key_heads);
  const int end_rank = ceil_div((key + 1) * size, key_heads);
  const Slice own = Shard{rank - first_rank, end_rank - first_rank}.part_of(group);
  return {own.times(1, key * group), {key, 1}};
}

// GPUs pad a weight to tiles of 128, so that unit is tried first.
Slice share_inputs(const Graph& g, const Matrix& down) {
  const Shard shard = g.shard();
  if (shard.is_whole()) return {0, down.size_k};
  const WeightFormat format = g.checkpoint().loaded_format(down);
  for (const int unit : {std::lcm(128, std::max(format.group_size, 1)), 128, 64, 32, 16, 8}) {
    bool suits = true;
    for (int rank = 0; rank < shard.size; ++rank) {
      suits = suits &&
              can_slice(format, Shard{rank, shard.size}.part_of(down.size_k, unit), down.size_k);
    }
    if (suits) return shard.part_of(down.size_k, unit);
  }
  fail(
      "{} has {} inputs in {}, which cannot be cut into {} parts on its groups of scales; use a "
      "smaller --tensor-parallel-size",
      down.module, down.size_k, format_name(format), shard.size);
}

RouteShape share_experts(const Graph& g, RouteShape all, int width) {
  const Shard shard = g.shard();
  if (width >= 128 * shard.size || all.routed % shard.size != 0) return all;
  const Slice own = shard.part_of(all.routed);
  all.before = own.first;
  all.after = all.routed - own.end();
  all.routed = own.count;
  return all;
}

// 64 columns of FP32 keep a part as aligned as a buffer.
std::optional<int> gathered_unit(const Graph& g, int width) {
  for (const int unit : {128, 64}) {
    if (!g.shard().is_whole() && width / unit >= g.shard().size) return unit;
  }
  return std::nullopt;
}

}  // namespace nybble
