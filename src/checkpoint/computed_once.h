// For what all ranks must know of whole tensors, and only one should read them for.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace nybble {

template <class T>
class ComputedOnce {
 public:
  // The first thread to ask for `key` computes it, and the others wait.
  T get(const std::string& key, const std::function<T()>& compute) {
    std::unique_lock lock(mutex_);
    Entry& entry = entries_[key];
    lock.unlock();
    const std::lock_guard computing(entry.mutex);
    if (!entry.value) entry.value = compute();
    return *entry.value;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<T> value;
  };

  std::mutex mutex_;  // guards the map, but not its entries
  std::map<std::string, Entry> entries_;
};

}  // namespace nybble
