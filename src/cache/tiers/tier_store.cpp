#include "cache/tiers/tier_store.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

constexpr std::chrono::seconds kDiskPatience(10);
// It takes the bus about as long as a decode step takes.
constexpr size_t kBatchBytes = size_t{256} << 20;

}  // namespace

TierStore::TierStore(PrefixCache& cache, const CacheLayout& layout, Backend& backend,
                     const TierSetup& setup)
    : cache_(cache),
      page_bytes_(layout.block_bytes()),
      snapshot_bytes_(layout.state_bytes()),
      host_(backend, layout, setup.host_bytes, setup.pinned_at_start) {
  if (setup.folder.empty()) return;
  disk_.emplace(EntryFiles(setup.folder, setup.model), setup.disk_bytes);
  scanning_ = true;
}

int TierStore::pages_for(bool is_snapshot) const {
  return static_cast<int>(ceil_div(bytes_of(is_snapshot), page_bytes_));
}

Extents TierStore::extents_of(int id) const {
  return host_.extents(records_[id].pages, bytes_of(records_[id].name.is_snapshot()));
}

int TierStore::batch_blocks() const {
  return static_cast<int>(std::max<size_t>(kBatchBytes / page_bytes_, 1));
}

std::vector<int> TierStore::take_pages(bool is_snapshot) {
  const int count = pages_for(is_snapshot);
  if (host_.num_free() + evictable_pages_ < count) return {};
  while (host_.num_free() < count) {
    const Record& oldest = records_[evictable_.front()];
    if (spared_after_ && oldest.listed_at > *spared_after_ && !oldest.on_disk) return {};
    free_pages(evictable_.front());
  }
  return host_.take(count);
}

// More room makes a swap faster, but the newer half of the entries is not given up for that.
int TierStore::begin_swap(int least_pages) {
  const int wanted = std::max(least_pages, std::min(4 * batch_blocks(), evictable_pages_ / 2));
  int room = host_.num_free();
  int64_t newest = 0;
  for (auto id = evictable_.begin(); id != evictable_.end() && room < wanted; ++id) {
    room += static_cast<int>(records_[*id].pages.size());
    newest = std::max(newest, records_[*id].listed_at);
  }
  spared_after_ = newest;
  return std::max(least_pages - room, 0);
}

void TierStore::add(const EntryName& name, std::vector<int> pages) {
  const int id = record_for(name);
  if (records_[id].pages.empty()) {
    records_[id].pages = std::move(pages);
  } else {
    host_.give_back(pages);
  }
  refresh(id);
}

void TierStore::refresh(int id) {
  Record& record = records_[id];
  unlist(record);
  if (disk_ && record.on_disk) {
    disk_->touch(record.name);
  } else if (disk_ && record.is_on_host() && !record.writing) {
    record.writing = true;
    disk_->write(id, record.name, extents_of(id));
  }
  settle(id);
}

void TierStore::demote(int id) {
  Record& record = records_[id];
  if (!record.place) return;
  evictable_.splice(evictable_.begin(), evictable_, *record.place);
  record.listed_at = 0;
}

void TierStore::lock(int id) {
  ++records_[id].locks;
  unlist(records_[id]);
}

void TierStore::unlock(int id) {
  --records_[id].locks;
  settle(id);
}

bool TierStore::start_reading(int id) {
  Record& record = records_[id];
  if (!disk_) return false;
  record.pages = take_pages(record.name.is_snapshot());
  record.reading = !record.pages.empty();
  if (record.reading) disk_->read(id, record.name, extents_of(id));
  return record.reading;
}

void TierStore::leave_to_disk(int id) {
  if (records_[id].place && records_[id].on_disk) free_pages(id);
}

void TierStore::forget(int id) {
  Record& record = records_[id];
  if (std::exchange(record.forgotten, true)) return;
  cache_.set_stored(record.name, -1);
  if (disk_) disk_->remove(record.name);
  settle(id);
}

void TierStore::poll() {
  if (!disk_) return;
  const std::vector<DiskReport> reports = disk_->take_reports();
  if (!reports.empty() || disk_->is_idle()) last_progress_ = Clock::now();
  for (const DiskReport& report : reports) take_in(report);
}

bool TierStore::is_stalled() const {
  return is_busy() && Clock::now() - last_progress_ > kDiskPatience;
}

TierStats TierStore::stats() const {
  TierStats stats = stats_;
  stats.host_bytes = host_.num_used() * page_bytes_;
  stats.host_limit = host_.capacity() * page_bytes_;
  stats.disk_bytes = disk_ ? disk_->used_bytes() : 0;
  return stats;
}

int TierStore::record_for(const EntryName& name) {
  if (const int id = cache_.stored(name); id >= 0) return id;
  if (free_ids_.empty()) {
    free_ids_.push_back(static_cast<int>(records_.size()));
    records_.emplace_back();
  }
  const int id = free_ids_.back();
  free_ids_.pop_back();
  records_[id] = {.name = name};
  cache_.set_stored(name, id);
  return id;
}

void TierStore::take_in(const DiskReport& report) {
  if (!report.succeeded) ++stats_.disk_failures;
  if (report.kind == DiskReport::Of::scanned) {
    scanning_ = false;
  } else if (report.kind == DiskReport::Of::found) {
    records_[record_for(report.name)].on_disk = true;
  } else if (report.kind == DiskReport::Of::gone) {
    const int id = cache_.stored(report.name);
    if (id < 0) return;
    records_[id].on_disk = false;
    settle(id);
  } else {
    const bool is_read = report.kind == DiskReport::Of::read;
    Record& record = records_[report.ticket];
    const auto bytes = static_cast<int64_t>(bytes_of(record.name.is_snapshot()));
    if (report.succeeded) (is_read ? stats_.bytes_from_disk : stats_.bytes_to_disk) += bytes;
    if (is_read && !report.succeeded) forget(report.ticket);
    if (!is_read) record.on_disk = report.succeeded;
    (is_read ? record.reading : record.writing) = false;
    settle(report.ticket);
  }
}

void TierStore::free_pages(int id) {
  unlist(records_[id]);
  host_.give_back(std::exchange(records_[id].pages, {}));
  settle(id);
}

void TierStore::unlist(Record& record) {
  if (!record.place) return;
  evictable_.erase(*record.place);
  evictable_pages_ -= static_cast<int>(record.pages.size());
  record.place.reset();
}

// After any change. Lists a record whose pages may be taken, and frees one that has nothing left.
void TierStore::settle(int id) {
  Record& record = records_[id];
  if (record.locks > 0 || record.reading || record.writing) return;
  if (record.forgotten || (record.pages.empty() && !record.on_disk)) {
    unlist(record);
    host_.give_back(std::exchange(record.pages, {}));
    if (!record.forgotten) cache_.set_stored(record.name, -1);
    free_ids_.push_back(id);
  } else if (!record.pages.empty() && !record.place) {
    record.place = evictable_.insert(evictable_.end(), id);
    record.listed_at = ++clock_;
    evictable_pages_ += static_cast<int>(record.pages.size());
  }
}

}  // namespace nybble
