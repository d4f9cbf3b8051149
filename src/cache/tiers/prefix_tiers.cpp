#include "cache/tiers/prefix_tiers.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>
#include <utility>

#include "base/elapsed.h"
#include "base/log.h"

namespace nybble {
namespace {

// A restore takes a few steps, so it has to spare more than a few tokens.
constexpr int kMinRestoredTokens = 32;
// A second restore finds a shorter prefix after a damaged file. The limit ensures an admission.
constexpr int kMaxRestores = 3;
// Beside running sequences, a wait leaves steps partly empty. It is not worth fewer tokens.
constexpr int kMinAwaitedLoss = 4096;
// A request takes one for itself and one for each of two snapshots.
constexpr int kSlotsPerRequest = 3;
// A prefix returns in at most this many parts, however full the host is.
constexpr int kMaxSwaps = 16;
// Under load, a snapshot that is this many times the size of its prefix's blocks is not copied.
// Short requests would else fill the bus and the tier.
constexpr int kMaxSnapshotRatio = 4;
constexpr int kMaxReserveShare = 8;  // an eighth of the host tier
constexpr std::chrono::microseconds kPollTime{200};

}  // namespace

PrefixTiers::PrefixTiers(const TierParts& parts, StatePool& states, std::vector<CacheCopy>& copies,
                         const CacheLayout& layout, const Limits& limits, Backend& backend,
                         const TierSetup& setup)
    : cache_(parts.cache),
      states_(states),
      copies_(copies),
      groups_(layout.groups),
      num_blocks_(limits.kv_blocks),
      // What two steps can allocate, since a copy starts after one and ends during the next.
      reserve_((2 * ceil_div(limits.max_num_batched_tokens, kKvBlockTokens) + limits.max_num_seqs) *
               static_cast<int>(groups_.size())),
      // Among a few snapshots, those at risk are ones that the next turn will replace anyway.
      reserve_slots_(limits.snapshots() >= 3 * kSlotsPerRequest ? kSlotsPerRequest : 0),
      disk_room_(setup.disk_bytes - setup.disk_bytes / 8),
      store_(parts.store),
      offloader_(parts, backend, limits.kv_blocks, limits.max_num_seqs + limits.snapshots()),
      restorer_(parts, layout, states, backend) {}

// From the end, so that a prefix is evicted after what follows it.
template <class Visit>
void PrefixTiers::for_each_block(const PrefixHit& hit, const Visit& visit) const {
  for (int position = ceil_div(hit.length, kKvBlockTokens) - 1; position >= 0; --position) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (position >= groups_[group].first_block(hit.length)) visit(hit.blocks[group][position]);
    }
  }
}

bool PrefixTiers::clears(const Admission& admission) {
  const PrefixHit& hit = admission.hit;
  if (restoring() != nullptr) return false;
  if (!store_.is_stalled() && store_.host().num_pinned() > 0) {
    if (store_.is_scanning()) return false;
    const int tolerated_tokens = stuck_ ? INT_MAX : admission.is_alone ? 0 : kMinAwaitedLoss;
    const bool has_safe_slots = snapshots_are_safe(admission, tolerated_tokens);
    if (has_safe_slots && start_restore(admission)) return false;

    for_each_block(hit, [&](int32_t block) { cache_.touch(block); });
    const int blocks_at_risk = has_safe_slots ? offloader_.blocks_at_risk(admission.new_blocks) : 0;
    if (!has_safe_slots || blocks_at_risk * kKvBlockTokens > tolerated_tokens) {
      if (has_safe_slots) wanted_blocks_ = std::max(wanted_blocks_, admission.new_blocks);
      awaited_ = true;
      return false;
    }
  }
  for_each_block(hit, [&](int32_t block) { offloader_.reconsider({false, block}); });
  if (hit.snapshot_slot >= 0) offloader_.reconsider({true, hit.snapshot_slot});
  admission.sequence.restores = 0;
  stuck_ = false;
  return true;
}

// Under load it looks further ahead, so that the next requests need not wait.
bool PrefixTiers::snapshots_are_safe(const Admission& admission, int tolerated_tokens) {
  resumed_slot_ = admission.hit.snapshot_slot;
  wanted_slots_ = kSlotsPerRequest * (admission.is_alone ? 1 : 3);
  const size_t worthwhile_blocks = store_.pages_for(true) / kMaxSnapshotRatio / groups_.size();
  shortest_snapshot_ =
      admission.is_alone ? 0 : std::min<int>(worthwhile_blocks * kKvBlockTokens, kMinAwaitedLoss);
  return std::ranges::all_of(
      states_.endangered(kSlotsPerRequest, resumed_slot_), [&](const Snapshot& snapshot) {
        return snapshot.length <= tolerated_tokens || offloader_.is_done({true, snapshot.slot});
      });
}

bool PrefixTiers::start_restore(const Admission& admission) {
  if (admission.sequence.restores == kMaxRestores) return false;
  const int shortest = admission.hit.length + kMinRestoredTokens;
  if (admission.reusable.size() < shortest) return false;
  const PrefixHit hit = cache_.find(admission.reusable, /*with_stored=*/true);
  if (hit.length < shortest) return false;
  ++admission.sequence.restores;
  stuck_ = false;
  int slot = -1;
  if (hit.snapshot_slot >= PrefixHit::kStored) {
    const StatePool::Allocation allocation = states_.allocate(-1);
    slot = allocation.slot;
    if (allocation.moved_to >= 0) {
      copies_.push_back({CacheCopy::Of::state, slot, allocation.moved_to});
    }
  } else if (hit.snapshot_slot >= 0) {
    states_.touch(hit.snapshot_slot);
  }
  restorer_.start(admission.sequence, hit, admission.hit.length, slot);
  // In a full host, two prefixes swap places in parts. If this one alone fills it, some blocks are
  // given up to make a start.
  const int shortfall = store_.begin_swap(ceil_div(restorer_.missing_blocks(), kMaxSwaps));
  for (const int32_t block : cache_.next_evicted(shortfall)) offloader_.pass_over({false, block});
  return true;
}

void PrefixTiers::invalidate(Prefix prefix) {
  restorer_.cancel();
  for (const int id : cache_.stored_under(prefix)) store_.forget(id);
}

void PrefixTiers::poll() {
  store_.poll();
  offloader_.lane().poll();
  restorer_.poll();
  if (store_.is_stalled()) restorer_.cancel();
}

void PrefixTiers::advance() {
  const int64_t handled = offloader_.handled();
  std::vector<int> slots;
  for (const Snapshot& snapshot : states_.endangered(wanted_slots_, resumed_slot_)) {
    if (snapshot.length >= shortest_snapshot_) slots.push_back(snapshot.slot);
  }
  offloader_.offload_snapshots(slots);
  const int missing = restorer_.missing_blocks();
  // Until they are evicted, the reserve's blocks take room in both places.
  const int reserve = std::min(reserve_, store_.host().num_pinned() / kMaxReserveShare);
  offloader_.offload_blocks(std::max(wanted_blocks_, missing) + reserve);

  if (restoring() != nullptr) {
    const std::vector<int32_t> victims = cache_.next_evicted(missing);
    const auto unsafe = std::ranges::find_if(victims, [&](int32_t block) {
      return !offloader_.is_done({false, block});
    });
    const auto safe = cache_.num_free() + static_cast<int>(unsafe - victims.begin());
    // If nothing can move, blocks are given up, and failing that the restore.
    const bool moves = restorer_.advance(safe) || is_busy() || restorer_.missing_blocks() == 0 ||
                       restorer_.advance(ceil_div(missing, kMaxSwaps));
    if (!moves) restorer_.cancel();
  }
  offloader_.lane().issue();
  restorer_.lane().issue();
  if (std::exchange(awaited_, false)) stuck_ = !is_busy() && offloader_.handled() == handled;
  wanted_blocks_ = 0;
  wanted_slots_ = reserve_slots_;
  resumed_slot_ = -1;
}

void PrefixTiers::pin_ahead() {
  if (wants_pages()) store_.grow();
}

// What a tier with that room would push out again is passed over. Snapshots come first in the
// result, and each kind from its newest.
std::vector<CacheItem> PrefixTiers::choose_newest(size_t room) {
  const size_t half = room / 2;
  std::vector<CacheItem> chosen;
  const auto choose = [&](CacheItem item, size_t kept_free) {
    const size_t bytes = store_.pages_for(item.is_snapshot) * store_.bytes_of(false);
    if (room < bytes + kept_free) return offloader_.pass_over(item);
    room -= bytes;
    offloader_.reconsider(chosen.emplace_back(item));
  };
  const std::vector<Snapshot> snapshots = states_.endangered(INT_MAX, -1);
  for (auto snapshot = snapshots.rbegin(); snapshot != snapshots.rend(); ++snapshot) {
    choose({true, snapshot->slot}, snapshot == snapshots.rbegin() ? 0 : half);
  }
  const std::vector<int32_t> blocks = cache_.next_evicted(num_blocks_);
  for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) choose({false, *block}, 0);
  return chosen;
}

// Blocks go oldest first and snapshots last, which is also the order of their eviction from a tier.
void PrefixTiers::copy_out(std::span<const CacheItem> items) {
  std::vector<int> slots;
  for (auto item = items.rbegin(); item != items.rend(); ++item) {
    if (item->is_snapshot) slots.push_back(item->index);
  }
  for (bool busy = true; busy && !store_.is_stalled();) {
    poll();
    const bool was_busy = is_busy();
    offloader_.offload_blocks(num_blocks_);
    if (offloader_.blocks_at_risk(num_blocks_) == 0) offloader_.offload_snapshots(slots);
    offloader_.lane().issue();
    busy = was_busy || is_busy();
    std::this_thread::sleep_for(kPollTime);
  }
}

void PrefixTiers::save_all() {
  if (!store_.has_disk()) return;
  const auto start = std::chrono::steady_clock::now();
  const int64_t written_before = store_.stats().bytes_to_disk;
  copy_out(choose_newest(disk_room_));
  const double time = seconds_since(start);
  log_info("saved {} MiB of prefixes to disk in {:.2f} s",
           (store_.stats().bytes_to_disk - written_before) >> 20, time);
}

void PrefixTiers::evacuate() {
  const std::vector<CacheItem> items = choose_newest(std::max(stats().host_limit, disk_room_));
  int pages = 0;
  for (const CacheItem item : items) {
    const int id = cache_.stored(item);
    if (id < 0 || !store_[id].is_on_host()) pages += store_.pages_for(item.is_snapshot);
  }
  while (store_.host().can_grow() && store_.host().num_free() < pages) store_.grow();
  copy_out(items);
  for (; lanes_are_busy(); std::this_thread::sleep_for(kPollTime)) {  // after a stalled disk
    offloader_.lane().issue();
    poll();
  }
}

TierStats PrefixTiers::stats() const {
  TierStats stats = store_.stats();
  stats.restored_tokens += restorer_.restored_tokens();
  stats.bytes_to_host += offloader_.copied_bytes();
  stats.bytes_from_host += restorer_.copied_bytes();
  return stats;
}

bool PrefixTiers::is_busy() const { return lanes_are_busy() || store_.is_busy(); }

bool PrefixTiers::lanes_are_busy() const {
  return offloader_.lane().pending() > 0 || restorer_.lane().pending() > 0;
}

// Once half of the device's cache is in use, all that it holds may be evicted by one prompt.
bool PrefixTiers::wants_pages() const {
  if (!store_.host().can_grow()) return false;
  const int used = num_blocks_ - cache_.num_free();
  const auto snapshots = static_cast<int>(states_.endangered(kSlotsPerRequest, -1).size());
  return store_.host().num_free() <
         (2 * used > num_blocks_ ? used : 0) + snapshots * store_.pages_for(true);
}

}  // namespace nybble
