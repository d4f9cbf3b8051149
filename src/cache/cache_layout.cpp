#include "cache/cache_layout.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <map>
#include <numeric>
#include <stdexcept>

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {
namespace {

// The size that leaves the fewest places in groups empty, and of those the largest.
int layers_per_group(const std::map<int, int>& layers_by_window, int num_layers) {
  int best = 0;
  int fewest_places = INT_MAX;
  for (int size = 1; size <= num_layers; ++size) {
    int groups = 0;
    for (const auto& [window, layers] : layers_by_window) groups += ceil_div(layers, size);
    if (groups > kMaxCacheGroups) continue;
    if (groups * size <= fewest_places) best = size;
    fewest_places = std::min(fewest_places, groups * size);
  }
  if (best == 0 && num_layers > 0) throw std::logic_error("a model has too many different windows");
  return best;
}

}  // namespace

int CacheGroup::first_block(int position) const {
  return window == 0 ? 0 : std::max(0, position - window + 1) / kKvBlockTokens;
}

// A step's first query reads window - 1 earlier positions, which may start at the end of a block.
int CacheGroup::max_blocks(int max_num_batched_tokens) const {
  if (window == 0) return INT_MAX / kKvBlockTokens;
  const int64_t positions = int64_t{window} - 1 + max_num_batched_tokens;
  return 1 + static_cast<int>(ceil_div(positions - 1, kKvBlockTokens));
}

size_t CacheLayout::block_bytes() const {
  return std::reduce(block_arrays.begin(), block_arrays.end());
}

size_t CacheLayout::state_bytes() const {
  return std::reduce(state_arrays.begin(), state_arrays.end());
}

int CacheLayout::blocks_for(int context_len, int max_num_batched_tokens) const {
  const auto all = static_cast<int>(ceil_div(int64_t{context_len}, kKvBlockTokens));
  int blocks = 0;
  for (const CacheGroup& group : groups) {
    blocks += std::min(all, group.max_blocks(max_num_batched_tokens));
  }
  return blocks;
}

int CacheLayout::longest_context(int blocks, int max_num_batched_tokens) const {
  int longest = 0;
  for (int step = 1 << 30; step >= kKvBlockTokens; step /= 2) {
    if (blocks_for(longest + step, max_num_batched_tokens) <= blocks) longest += step;
  }
  return longest;
}

size_t CacheLayout::tokens_in(int blocks) const {
  return blocks / std::max<size_t>(groups.size(), 1) * kKvBlockTokens;
}

CacheLayout form_cache_groups(std::span<const CacheSpec> specs) {
  std::map<int, int> layers_by_window;
  int num_paged = 0;
  for (const CacheSpec& spec : specs) {
    if (spec.kind == CacheSpec::Kind::recurrent) continue;
    ++layers_by_window[spec.window];
    ++num_paged;
  }
  const int group_size = layers_per_group(layers_by_window, num_paged);

  struct OpenGroup {
    int index = 0;
    int layers = 0;
    int arrays = 0;
  };
  std::map<int, OpenGroup> open;  // by window
  CacheLayout layout;
  for (const CacheSpec& spec : specs) {
    if (spec.kind == CacheSpec::Kind::recurrent) {
      layout.layers.push_back({-1, static_cast<int>(layout.state_arrays.size())});
      layout.state_arrays.insert(layout.state_arrays.end(), spec.bytes.begin(), spec.bytes.end());
      continue;
    }
    OpenGroup& group = open[spec.window];
    if (group.layers % group_size == 0) {
      group = {.index = static_cast<int>(layout.groups.size())};
      layout.groups.push_back({spec.window});
    }
    ++group.layers;
    layout.layers.push_back({group.index, group.arrays});
    for (const size_t bytes : spec.bytes) {
      if (group.arrays == std::ssize(layout.block_arrays)) layout.block_arrays.push_back(bytes);
      if (layout.block_arrays[group.arrays++] != bytes) {
        throw std::logic_error("layers of different cache groups have blocks of different sizes");
      }
    }
  }
  return layout;
}

}  // namespace nybble
