#include "cache/tiers/disk_store.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <unordered_set>
#include <utility>

#include "base/log.h"
#include "base/parallel.h"

namespace nybble {
namespace {

constexpr int kReadingThreads = 8;
// The folder is listed each time that this part of the limit has been written. That finds what
// other servers have added and removed.
constexpr size_t kListingsPerLimit = 16;
// Each file also takes about 2 KiB of memory.
constexpr size_t kMaxFiles = size_t{1} << 18;
// For others who use the disk.
constexpr size_t kFreeDiskBytes = size_t{1} << 30;
constexpr int64_t kNanoseconds = 1'000'000'000;

}  // namespace

DiskStore::DiskStore(EntryFiles files, size_t limit) : files_(std::move(files)), limit_(limit) {
  queue(changes_, [this] { scan(); });
  threads_.emplace_back([this] { work(changes_); });
  for (int i = 0; i < kReadingThreads; ++i) threads_.emplace_back([this] { work(reads_); });
}

DiskStore::~DiskStore() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void DiskStore::read(int ticket, const EntryName& name, Extents content) {
  queue(reads_, [this, ticket, name, content = std::move(content)] {
    const bool succeeded = attempt([&] { files_.read(name, content); }, warned_of_read_,
                                   "its tokens are computed again");
    report({DiskReport::Of::read, succeeded, ticket});
  });
}

void DiskStore::write(int ticket, const EntryName& name, Extents content) {
  queue(changes_, [this, ticket, name, content = std::move(content)] {
    const auto write_file = [&] {
      const size_t bytes = charge(EntryFiles::file_bytes(content));
      if (room_ < bytes) make_room(bytes);
      if (room_ < bytes) fail("{} has no room for {} bytes", files_.folder().string(), bytes);
      files_.write(name, content);
      room_ -= bytes;
      used_ += bytes;
      stamp(known_.insert_or_assign(files_.file_name(name), name).first->first);
    };
    const bool succeeded = attempt(write_file, warned_of_write_, "that prefix is not saved");
    report({DiskReport::Of::written, succeeded, ticket});
  });
}

void DiskStore::touch(const EntryName& name) {
  queue(changes_, [this, name] { stamp(files_.file_name(name)); });
}

void DiskStore::remove(const EntryName& name) {
  queue(changes_, [this, name] {
    const std::string file_name = files_.file_name(name);
    known_.erase(file_name);
    unlink((files_.folder() / file_name).c_str());
  });
}

std::vector<DiskReport> DiskStore::take_reports() {
  const std::lock_guard lock(mutex_);
  return std::exchange(reports_, {});
}

bool DiskStore::is_idle() const {
  const std::lock_guard lock(mutex_);
  return unfinished_ == 0 && reports_.empty();
}

// A thread that has work looks for more before it sleeps, so a long queue needs no wake-up.
void DiskStore::queue(Tasks& tasks, std::function<void()> task) {
  std::unique_lock lock(mutex_);
  const bool was_empty = tasks.empty();
  tasks.push_back(std::move(task));
  ++unfinished_;
  lock.unlock();
  if (was_empty) wake_.notify_all();
}

void DiskStore::work(Tasks& tasks) {
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [&] { return stopping_ || !tasks.empty(); });
    if (stopping_) return;
    const std::function<void()> task = std::move(tasks.front());
    tasks.pop_front();
    lock.unlock();
    task();
    lock.lock();
    --unfinished_;
  }
}

void DiskStore::report(const DiskReport& report) {
  const std::lock_guard lock(mutex_);
  reports_.push_back(report);
}

bool DiskStore::attempt(const std::function<void()>& action, std::atomic<bool>& warned,
                        const char* effect) {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    if (!warned.exchange(true)) {
      log_warning("{}, so {}; /metrics counts further such failures", error.what(), effect);
    }
    return false;
  }
}

void DiskStore::scan() {
  const auto read_names = [&] {
    const std::vector<Listed> files = make_room(0);
    std::mutex known_mutex;
    run_in_parallel(files.size(), kReadingThreads, [&](size_t index) {
      const std::optional<EntryName> name = files_.read_name(files[index].name);
      if (!name) return;
      report({.kind = DiskReport::Of::found, .name = *name});
      const std::lock_guard lock(known_mutex);
      known_.emplace(files[index].name, *name);
    });
  };
  report({DiskReport::Of::scanned, attempt(read_names, warned_of_read_, "no prefix is restored")});
}

// Removes the oldest files, of any model, and returns the rest. With 0 it only keeps the limit.
std::vector<DiskStore::Listed> DiskStore::make_room(size_t bytes) {
  std::vector<Listed> files;
  size_t used = 0;
  for (const auto& file : std::filesystem::directory_iterator(files_.folder())) {
    struct stat status {};
    if (file.path().extension() != kEntrySuffix || lstat(file.path().c_str(), &status) != 0)
      continue;
    files.push_back({status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec,
                     file.path().filename(), charge(status.st_size)});
    used += files.back().bytes;
  }
  const size_t reach = used + std::filesystem::space(files_.folder()).available;
  const size_t limit =
      bytes == 0 ? limit_ : std::min(limit_, reach - std::min(reach, kFreeDiskBytes));
  room_ = bytes == 0 || bytes > limit ? 0 : std::max(bytes, limit / kListingsPerLimit);
  std::ranges::sort(files, std::greater(), &Listed::modified);
  for (; used + room_ > limit; files.pop_back()) {
    unlink((files_.folder() / files.back().name).c_str());
    used -= files.back().bytes;
  }
  used_ = used;

  std::unordered_set<std::string_view> present;
  for (const Listed& file : files) present.insert(file.name);
  std::erase_if(known_, [&](const auto& entry) {
    if (present.contains(entry.first)) return false;
    report({.kind = DiskReport::Of::gone, .name = entry.second});
    return true;
  });
  return files;
}

size_t DiskStore::charge(size_t file_bytes) const {
  return std::max(file_bytes, limit_ / kMaxFiles);
}

// The kernel's own stamps are too coarse to keep a prefix's blocks in order.
void DiskStore::stamp(const std::string& file_name) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  last_stamp_ = std::max<int64_t>(last_stamp_ + 1, now.count());
  const timespec time{last_stamp_ / kNanoseconds, last_stamp_ % kNanoseconds};
  const timespec times[] = {time, time};
  utimensat(AT_FDCWD, (files_.folder() / file_name).c_str(), times, AT_SYMLINK_NOFOLLOW);
}

}  // namespace nybble
