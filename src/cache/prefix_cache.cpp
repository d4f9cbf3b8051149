#include "cache/prefix_cache.h"

#include <iterator>
#include <utility>

namespace nybble {
namespace {

int common_length(std::span<const TokenKey> a, std::span<const TokenKey> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

struct BlockMatch {
  int32_t block = -1;
  int length = 0;
};

BlockMatch whole_match(int32_t block) { return {block, block >= 0 ? kKvBlockTokens : 0}; }

// The first node from `node` on that has that entry, and how many of `tokens` it shares.
template <class Iterator, class Entry>
BlockMatch first_match(Iterator node, const Iterator& end, std::span<const TokenKey> tokens,
                       Entry entry) {
  for (; node != end && node->first.front() == tokens.front(); ++node) {
    const int32_t block = entry(node->second);
    if (block >= 0) return {block, common_length(tokens, node->first)};
  }
  return {};
}

template <class Nodes, class Entry>
BlockMatch best_match(const Nodes& nodes, std::span<const TokenKey> tokens, Entry entry) {
  const auto next = nodes.lower_bound(tokens);
  const BlockMatch after = first_match(next, nodes.end(), tokens, entry);
  const BlockMatch before = first_match(std::reverse_iterator(next), nodes.rend(), tokens, entry);
  return before.length > after.length ? before : after;
}

}  // namespace

PrefixCache::PrefixCache(const CacheLayout& layout, int num_blocks, int num_slots)
    : groups_(layout.groups),
      has_state_(layout.has_state()),
      pool_(num_blocks),
      blocks_(num_blocks),
      snapshots_(num_slots),
      versions_{std::vector<uint64_t>(num_blocks, 1), std::vector<uint64_t>(num_slots, 1)} {}

PrefixHit PrefixCache::find(Prefix prefix, bool with_stored) const {
  const auto num_groups = static_cast<int>(groups_.size());
  PrefixHit hit{.blocks = std::vector<std::vector<int32_t>>(num_groups)};
  std::vector<int> last_gap(num_groups, -1);  // the last block so far that is not wholly cached
  const auto resumes_at = [&](int length) {
    for (int group = 0; group < num_groups; ++group) {
      if (groups_[group].first_block(length) <= last_gap[group]) return false;
    }
    return true;
  };

  const Siblings none;
  for (int index = 0; index < prefix.num_blocks() && resumes_at(prefix.size()); ++index) {
    const int start = index * kKvBlockTokens;
    const Prefix through = prefix.first(start + kKvBlockTokens);
    const auto found = tree_.find(prefix.hashes[index]);
    const Siblings& siblings = found == tree_.end() ? none : found->second;
    const Nodes& nodes = siblings.nodes;
    const bool is_only = siblings.only_block && siblings.only_block == through.whole_hash();
    const std::vector<TokenKey> tokens = is_only ? std::vector<TokenKey>() : through.tail();

    std::array<BlockMatch, kMaxCacheGroups> matches;
    int shared = through.size() - start;
    for (int group = 0; group < num_groups; ++group) {
      const Entry entry{group, with_stored};
      matches[group] =
          is_only ? whole_match(entry(nodes.begin()->second)) : best_match(nodes, tokens, entry);
      hit.blocks[group].push_back(matches[group].block);
      shared = std::min(shared, matches[group].length);
    }
    if (shared > 0 && resumes_at(start + shared)) {
      hit.kv_length = start + shared;
      const Snapshot snapshot =
          is_only ? Snapshot{Entry{kSnapshot, with_stored}(nodes.begin()->second), hit.kv_length}
                  : snapshot_among(nodes, prefix.first(hit.kv_length), with_stored);
      if (snapshot.slot >= 0 && resumes_at(snapshot.length)) {
        hit.length = snapshot.length;
        hit.snapshot_slot = snapshot.slot;
      }
    }
    for (int group = 0; group < num_groups; ++group) {
      if (matches[group].length < kKvBlockTokens) last_gap[group] = index;
    }
  }
  if (!has_state_) hit.length = hit.kv_length;
  return hit;
}

std::vector<int> PrefixCache::invalidate(Prefix prefix) {
  for (const int32_t block : entries_under(prefix, 0, kSnapshot)) evict(block);
  return entries_under(prefix, kSnapshot, kSnapshot + 1);
}

// This is rare, so it looks at everything.
std::vector<int32_t> PrefixCache::entries_under(Prefix prefix, int first, int end) const {
  const std::vector<TokenKey> start = prefix.first(kKvBlockTokens).tail();
  std::vector<int32_t> values;
  for (const auto& [parent, siblings] : tree_) {
    const bool follows = prefix.hashes.size() > 1 && siblings.first_block == prefix.hashes[1];
    if (!follows && parent != prefix.hashes[0]) continue;
    for (const auto& [tokens, node] : siblings.nodes) {
      const size_t common = common_length(start, tokens);
      if (!follows && common < std::min(start.size(), tokens.size())) continue;
      for (int entry = first; entry < end; ++entry) {
        if (node[entry] >= 0) values.push_back(node[entry]);
      }
    }
  }
  return values;
}

int32_t PrefixCache::allocate() {
  if (pool_.num_free() == 0) evict(idle_.front());
  return pool_.allocate();
}

void PrefixCache::share(int32_t block) {
  if (is_idle(block)) idle_.erase(blocks_[block].idle_place);
  pool_.retain(block);
}

void PrefixCache::release(int32_t block) {
  pool_.release(block);
  if (!is_idle(block)) return;
  blocks_[block].idle_place = idle_.insert(idle_.end(), block);

  // A partly filled block is not worth keeping if a sibling begins with the same tokens.
  const auto [siblings, node, group] = *blocks_[block].place;
  if (siblings->second.only_block) return;
  const BlockMatch longer =
      first_match(std::next(node), siblings->second.nodes.end(), node->first, Entry{group});
  if (longer.length == std::ssize(node->first)) evict(block);
}

int32_t PrefixCache::insert(Prefix prefix, int group, int32_t block) {
  evict(block);  // It may be cached with fewer tokens.
  const Place place = place_of(prefix, group);
  const int32_t cached = place.value();
  if (cached < 0) {
    occupy(place, block);
  } else if (prefix.size() % kKvBlockTokens == 0) {
    share(cached);
    release(block);
    return cached;
  }
  return block;
}

void PrefixCache::evict_idle() {
  while (!idle_.empty()) evict(idle_.front());
}

Snapshot PrefixCache::find_snapshot(Prefix prefix) const {
  for (; prefix.size() > 0; prefix = prefix.first(prefix.last_block() * kKvBlockTokens)) {
    const auto siblings = tree_.find(prefix.parent());
    if (siblings == tree_.end()) continue;
    const Snapshot snapshot = snapshot_among(siblings->second.nodes, prefix, false);
    if (snapshot.slot >= 0) return snapshot;
  }
  return {};
}

void PrefixCache::insert_snapshot(Prefix prefix, int slot) {
  snapshots_[slot] = place_of(prefix, kSnapshot);
  snapshots_[slot].value() = slot;
}

void PrefixCache::erase_snapshot(int slot) {
  clear(snapshots_[slot]);
  ++versions_[1][slot];
}

void PrefixCache::move_snapshot(int from, int to) {
  snapshots_[to] = snapshots_[from];
  snapshots_[to].value() = to;
  ++versions_[1][from];
}

std::vector<int32_t> PrefixCache::next_evicted(int count) const {
  const int evicted = std::clamp(count - num_free(), 0, static_cast<int>(idle_.size()));
  return {idle_.begin(), std::next(idle_.begin(), evicted)};
}

void PrefixCache::touch(int32_t block) {
  if (is_idle(block)) idle_.splice(idle_.end(), idle_, blocks_[block].idle_place);
}

void PrefixCache::adopt(const EntryName& name, int32_t block) {
  if (const Place place = place_of(name); place.value() < 0) occupy(place, block);
}

EntryName PrefixCache::name_of(CacheItem item) const {
  const auto& [siblings, node, entry] = *find_place(item);
  EntryName name{.parent = siblings->first,
                 .first_block = siblings->second.first_block.value_or(BlockHash{}),
                 .group = entry,
                 .num_tokens = static_cast<int32_t>(node->first.size())};
  std::ranges::copy(node->first, name.tokens.begin());
  return name;
}

int PrefixCache::stored(CacheItem item) const {
  const Place* place = find_place(item);
  return place != nullptr ? place->node->second[kRecords + place->entry] : -1;
}

int PrefixCache::stored(const EntryName& name) const {
  const auto siblings = tree_.find(name.parent);
  if (siblings == tree_.end()) return -1;
  const Nodes& nodes = siblings->second.nodes;
  const auto node = nodes.find(std::span<const TokenKey>(name.tokens).first(name.num_tokens));
  return node != nodes.end() ? node->second[kRecords + name.group] : -1;
}

void PrefixCache::set_stored(const EntryName& name, int record) {
  Place place = place_of(name);
  place.entry += kRecords;
  place.value() = record;
  if (record < 0) clear(place);
}

std::vector<int> PrefixCache::stored_under(Prefix prefix) const {
  return entries_under(prefix, kRecords, 2 * kRecords);
}

// The longest within the last block of `prefix`. The node just before the tokens in the order is
// either a prefix of them, or shows how long such a prefix can be.
Snapshot PrefixCache::snapshot_among(const Nodes& nodes, Prefix prefix, bool with_stored) {
  const std::vector<TokenKey> tail = prefix.tail();
  for (std::span<const TokenKey> tokens = tail; !tokens.empty();) {
    const auto next = nodes.upper_bound(tokens);
    if (next == nodes.begin()) break;
    const auto& [other, node] = *std::prev(next);
    const int common = common_length(tokens, other);
    const bool is_prefix = common == std::ssize(other);
    const int slot = Entry{kSnapshot, with_stored}(node);
    if (is_prefix && slot >= 0) return {slot, prefix.last_block() * kKvBlockTokens + common};
    tokens = tokens.first(is_prefix ? common - 1 : common);
  }
  return {};
}

PrefixCache::Place PrefixCache::place_of(Prefix prefix, int entry) {
  Tree::value_type& siblings = *tree_.try_emplace(prefix.parent()).first;
  if (prefix.last_block() > 0) siblings.second.first_block = prefix.hashes[1];
  const Place place = place_in(siblings, prefix.tail(), entry);
  if (siblings.second.nodes.size() == 1) siblings.second.only_block = prefix.whole_hash();
  return place;
}

PrefixCache::Place PrefixCache::place_of(const EntryName& name) {
  Tree::value_type& siblings = *tree_.try_emplace(name.parent).first;
  if (name.first_block != BlockHash{}) siblings.second.first_block = name.first_block;
  return place_in(siblings, {name.tokens.begin(), name.tokens.begin() + name.num_tokens},
                  name.group);
}

PrefixCache::Place PrefixCache::place_in(Tree::value_type& siblings, std::vector<TokenKey> tokens,
                                         int entry) {
  Node empty;
  empty.fill(-1);
  const auto [node, is_new] = siblings.second.nodes.try_emplace(std::move(tokens), empty);
  if (is_new) siblings.second.only_block.reset();
  return {&siblings, node, entry};
}

const PrefixCache::Place* PrefixCache::find_place(CacheItem item) const {
  if (item.is_snapshot) return &snapshots_[item.index];
  const std::optional<Place>& place = blocks_[item.index].place;
  return place ? &*place : nullptr;
}

void PrefixCache::occupy(const Place& place, int32_t block) {
  place.value() = block;
  blocks_[block].place = place;
  pool_.retain(block);
}

void PrefixCache::clear(Place place) {
  place.value() = -1;
  if (std::ranges::max(place.node->second) >= 0) return;
  auto& [parent, siblings] = *place.siblings;
  siblings.nodes.erase(place.node);
  if (siblings.nodes.empty()) tree_.erase(tree_.find(parent));
}

// The sequences that use it keep it.
void PrefixCache::evict(int32_t block) {
  Block& record = blocks_[block];
  if (!record.place) return;
  if (is_idle(block)) idle_.erase(record.idle_place);
  clear(*record.place);
  record.place.reset();
  ++versions_[0][block];
  pool_.release(block);
}

}  // namespace nybble
