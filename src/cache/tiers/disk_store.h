// The disk tier: a folder of entries within a size limit, and the threads that read and write it.
// No call waits for the disk.
//
// The files are the only index, and their times of modification the order of eviction. So a crash
// leaves nothing to repair, and servers can share a folder without a lock.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "cache/tiers/entry_file.h"

namespace nybble {

struct DiskReport {
  enum class Of : uint8_t {
    found,    // `name` was in the folder at the start
    gone,     // `name` is there no longer
    scanned,  // all have been found
    read,     // these two end a call
    written,
  };
  Of kind;
  bool succeeded = true;
  int ticket = 0;
  EntryName name = {};
};

class DiskStore {
 public:
  // Starts to scan the folder.
  DiskStore(EntryFiles files, size_t limit);
  // Drops the tasks that have not begun.
  ~DiskStore();

  // The caller leaves `content` alone until the report with that ticket.
  void read(int ticket, const EntryName& name, Extents content);
  // These take effect in order.
  void write(int ticket, const EntryName& name, Extents content);
  void touch(const EntryName& name);
  void remove(const EntryName& name);

  std::vector<DiskReport> take_reports();
  // Whether every task has ended, and its report has been taken.
  bool is_idle() const;
  size_t used_bytes() const { return used_; }

 private:
  using Tasks = std::deque<std::function<void()>>;
  struct Listed {
    int64_t modified;
    std::string name;
    size_t bytes;
  };

  void queue(Tasks& tasks, std::function<void()> task);
  void work(Tasks& tasks);
  void report(const DiskReport& report);
  // Returns whether `action` did not throw. The first failure is logged.
  bool attempt(const std::function<void()>& action, std::atomic<bool>& warned, const char* effect);

  // The writing thread's.
  void scan();
  std::vector<Listed> make_room(size_t bytes);
  size_t charge(size_t file_bytes) const;
  void stamp(const std::string& file_name);
  std::unordered_map<std::string, EntryName> known_;  // by file name
  size_t room_ = 0;                                   // that may be written before the next listing
  int64_t last_stamp_ = 0;

  const EntryFiles files_;
  const size_t limit_;
  std::atomic<size_t> used_ = 0;
  std::atomic<bool> warned_of_read_ = false;
  std::atomic<bool> warned_of_write_ = false;

  mutable std::mutex mutex_;  // guards this block
  std::condition_variable wake_;
  Tasks reads_;
  Tasks changes_;
  int unfinished_ = 0;
  std::vector<DiskReport> reports_;
  bool stopping_ = false;

  std::vector<std::thread> threads_;
};

}  // namespace nybble
