#include "cache/tiers/restorer.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

constexpr int kMaxRestoringTransfers = 3;

}  // namespace

Restorer::Restorer(const TierParts& parts, const CacheLayout& layout, StatePool& states,
                   Backend& backend)
    : parts_(parts), groups_(layout.groups), states_(states), lane_(backend) {}

void Restorer::start(const Sequence& sequence, const PrefixHit& hit, int resident_length,
                     int slot) {
  Restore& restore = restore_.emplace(Restore{sequence, hit.length, resident_length, slot});
  if (slot >= 0) restore.waiting.push_back({hit.snapshot_slot - PrefixHit::kStored, 0});
  for (int position = 0; position < ceil_div(hit.length, kKvBlockTokens); ++position) {
    for (size_t group = 0; group < groups_.size(); ++group) {
      if (position < groups_[group].first_block(hit.length)) continue;
      const int32_t block = hit.blocks[group][position];
      if (block >= PrefixHit::kStored) {
        restore.waiting.push_back({block - PrefixHit::kStored, position});
      } else {
        parts_.cache.share(block);
        restore.held.emplace(position, block);
      }
    }
  }
  // What this evicts from the device must not push these off the disk.
  for (auto wanted = restore.waiting.rbegin(); wanted != restore.waiting.rend(); ++wanted) {
    parts_.store.lock(wanted->record);
    parts_.store.refresh(wanted->record);
  }
}

bool Restorer::advance(int max_blocks) {
  if (!restore_) return false;
  Restore& restore = *restore_;
  const bool reads = start_reads(restore);
  if (lane_.pending() >= kMaxRestoringTransfers) return reads;
  max_blocks = std::min({max_blocks, parts_.store.batch_blocks(), parts_.cache.available()});
  std::vector<Wanted> batch;
  const size_t taken = std::erase_if(restore.waiting, [&](const Wanted& wanted) {
    const TierStore::Record& record = parts_.store[wanted.record];
    if (record.forgotten || (record.pages.empty() && !record.on_disk)) {
      parts_.store.unlock(wanted.record);
    } else if (record.is_on_host() && record.name.is_snapshot()) {
      std::vector<RangeCopy> copies;
      append_copies(parts_.storage.state_extents(restore.slot),
                    parts_.store.extents_of(wanted.record), copies);
      send(restore, std::move(copies), {wanted});
    } else if (record.is_on_host() && std::ssize(batch) < max_blocks) {
      batch.push_back(wanted);
    } else {
      return false;
    }
    return true;
  });
  if (!batch.empty()) copy_blocks(restore, std::move(batch));
  return reads || taken > 0;
}

void Restorer::poll() {
  lane_.poll();
  if (!restore_ || !restore_->waiting.empty() || restore_->copying > 0) return;
  Restore& restore = *restore_;
  const Prefix prefix = restore.sequence.prefix(restore.length);
  const int resident_length = restore.resident_length;
  if (restore.has_snapshot) states_.save(std::exchange(restore.slot, -1), prefix);
  release(restore);
  restored_tokens_ += std::max(parts_.cache.find(prefix).length - resident_length, 0);
}

void Restorer::cancel() {
  if (!restore_) return;
  lane_.abandon();
  release(*restore_);
}

// A long prefix passes through a few pages, so it need not wait for the whole tier to be pinned.
bool Restorer::start_reads(Restore& restore) {
  bool started = false;
  int staged = 0;
  for (Wanted& wanted : restore.waiting) {
    const TierStore::Record& record = parts_.store[wanted.record];
    if (record.pages.empty() && record.on_disk && !record.forgotten) {
      if (!parts_.store.start_reading(wanted.record)) break;
      started = wanted.from_disk = true;
    }
    if (wanted.from_disk && ++staged == parts_.store.batch_blocks()) break;
  }
  return started;
}

void Restorer::copy_blocks(Restore& restore, std::vector<Wanted> batch) {
  const auto page_of = [&](const Wanted& wanted) { return parts_.store[wanted.record].pages[0]; };
  std::ranges::sort(batch, {}, page_of);
  std::vector<int32_t> blocks(batch.size());
  for (int32_t& block : blocks) block = parts_.cache.allocate();
  std::ranges::sort(blocks);
  std::vector<int> pages(batch.size());
  for (size_t index = 0; index < batch.size(); ++index) {
    pages[index] = page_of(batch[index]);
    batch[index].block = blocks[index];
    restore.held.emplace(batch[index].position, blocks[index]);
  }
  send(restore, parts_.block_copies(blocks, pages, false), std::move(batch));
}

void Restorer::send(Restore& restore, std::vector<RangeCopy> copies, std::vector<Wanted> batch) {
  ++restore.copying;
  lane_.add(std::move(copies), false, [this, &restore, serial = ended_, batch = std::move(batch)] {
    const bool is_current = serial == ended_;
    if (is_current) --restore.copying;
    for (const Wanted& wanted : batch) {
      const TierStore::Record& record = parts_.store[wanted.record];
      const bool arrived = is_current && !record.forgotten;
      if (arrived && record.name.is_snapshot()) restore.has_snapshot = true;
      if (arrived && !record.name.is_snapshot()) parts_.cache.adopt(record.name, wanted.block);
      parts_.store.unlock(wanted.record);
      if (!arrived) continue;
      copied_bytes_ += static_cast<int64_t>(parts_.store.bytes_of(record.name.is_snapshot()));
      parts_.store.demote(wanted.record);
      if (wanted.from_disk) parts_.store.leave_to_disk(wanted.record);
    }
  });
}

// From the end, so that a prefix is evicted after what follows it.
void Restorer::release(Restore& restore) {
  for (const Wanted& wanted : restore.waiting) parts_.store.unlock(wanted.record);
  for (auto held = restore.held.rbegin(); held != restore.held.rend(); ++held) {
    parts_.cache.release(held->second);
  }
  if (restore.slot >= 0) states_.release(restore.slot);
  parts_.store.end_swap();
  restore_.reset();
  ++ended_;
}

}  // namespace nybble
