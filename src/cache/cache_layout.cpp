#include "cache/cache_layout.h"

#include <algorithm>
#include <climits>
#include <cstdint>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {
namespace {

// More groups would save little, unless some split their blocks.
constexpr size_t kMaxEqualGroups = 8;

using Splits = std::map<int, int>;  // by window; 1 where there is none

// For each window whose layers all have one size, which is a whole part of the largest.
Splits find_splits(std::span<const CacheSpec> specs) {
  std::vector<size_t> largest;
  for (const CacheSpec& spec : specs) {
    if (spec.kind != CacheSpec::Kind::recurrent) largest = std::max(largest, spec.bytes);
  }
  Splits splits;
  for (const CacheSpec& spec : specs) {
    if (spec.kind == CacheSpec::Kind::recurrent) continue;
    const size_t times = largest[0] / spec.bytes[0];
    const bool divides = std::ranges::equal(
        spec.bytes, largest, [&](size_t own, size_t whole) { return own * times == whole; });
    const int split = divides ? static_cast<int>(times) : 1;
    if (splits.try_emplace(spec.window, split).first->second != split) splits[spec.window] = 1;
  }
  std::erase_if(splits, [](const auto& entry) { return entry.second == 1; });
  return splits;
}

// What each further block of a long context takes.
size_t growing_bytes(const CacheLayout& layout) {
  return std::ranges::count(layout.groups, 0, &CacheGroup::window) * layout.block_bytes();
}

CacheLayout lay_out(std::span<const CacheSpec> specs, int group_size, const Splits& splits = {}) {
  using Bytes = std::vector<size_t>;
  struct OpenGroup {
    int index = 0;
    int layers = 0;
    std::map<Bytes, int> taken;  // parts of the places of each size
  };
  std::map<int, OpenGroup> open;             // by window
  std::map<Bytes, std::vector<int>> places;  // their first arrays
  CacheLayout layout;
  const auto append = [](const Bytes& bytes, Bytes& arrays) {
    arrays.insert(arrays.end(), bytes.begin(), bytes.end());
    return static_cast<int>(arrays.size() - bytes.size());
  };
  for (const CacheSpec& spec : specs) {
    if (spec.kind == CacheSpec::Kind::recurrent) {
      layout.layers.push_back({-1, append(spec.bytes, layout.state_arrays)});
      continue;
    }
    OpenGroup& group = open[spec.window];
    const int split = splits.contains(spec.window) ? splits.at(spec.window) : 1;
    if (group.layers % (group_size * split) == 0) {
      group = {.index = static_cast<int>(layout.groups.size())};
      layout.groups.push_back({spec.window, split});
    }
    ++group.layers;
    Bytes whole = spec.bytes;
    for (size_t& bytes : whole) bytes *= split;
    std::vector<int>& fitting = places[whole];
    const int taken = group.taken[whole]++;
    if (taken / split == std::ssize(fitting)) fitting.push_back(append(whole, layout.block_arrays));
    layout.layers.push_back({group.index, fitting[taken / split], taken % split});
  }
  return layout;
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

size_t CacheLayout::tokens_in(int blocks, int max_num_batched_tokens) const {
  if (std::ranges::count(groups, 0, &CacheGroup::window) > 0)
    return longest_context(blocks, max_num_batched_tokens);
  return blocks / std::max<size_t>(groups.size(), 1) * kKvBlockTokens;
}

// Groups have the size at which a block of each takes the fewest bytes, and of those the largest.
// They split their blocks where a long context then takes less.
CacheLayout form_cache_groups(std::span<const CacheSpec> specs) {
  std::map<int, int> layers_by_window;
  int largest = 1;
  for (const CacheSpec& spec : specs) {
    if (spec.kind != CacheSpec::Kind::recurrent)
      largest = std::max(largest, ++layers_by_window[spec.window]);
  }
  CacheLayout best = lay_out(specs, largest);
  if (best.groups.size() > kMaxCacheGroups)
    throw std::logic_error("a model has too many different windows");
  const auto bytes = [](const CacheLayout& layout) {
    return layout.groups.size() * layout.block_bytes();
  };
  for (int size = largest - 1; size > 0 && layers_by_window.size() > 1; --size) {
    CacheLayout layout = lay_out(specs, size);
    if (layout.groups.size() > kMaxEqualGroups) break;
    if (bytes(layout) < bytes(best)) best = std::move(layout);
  }
  const Splits splits = find_splits(specs);
  for (int size = largest; size > 0 && !splits.empty(); --size) {
    CacheLayout layout = lay_out(specs, size, splits);
    if (layout.groups.size() > kMaxCacheGroups) break;
    const auto costs = [&](const CacheLayout& each) {
      return std::pair(growing_bytes(each), bytes(each));
    };
    if (costs(layout) < costs(best)) best = std::move(layout);
  }
  return best;
}

}  // namespace nybble
