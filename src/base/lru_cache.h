// A map with a limit on its memory. The least recently used entry goes first. Safe on any thread.
#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

namespace nybble {

template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  std::optional<Value> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    order_.splice(order_.begin(), order_, found->second.place);
    return found->second.value;
  }

  // `bytes` is what the entry counts for. A key that is present keeps its value.
  void add(Key key, Value value, size_t bytes) {
    if (bytes > max_bytes_) return;
    Order place(1);  // Allocated first, so that running out of memory changes nothing.
    const std::lock_guard lock(mutex_);
    const auto [entry, is_new] =
        entries_.try_emplace(std::move(key), Entry{std::move(value), bytes, place.begin()});
    if (!is_new) return;
    place.front() = &entry->first;
    order_.splice(order_.begin(), place);
    for (bytes_ += bytes; bytes_ > max_bytes_; order_.pop_back()) {
      const auto oldest = entries_.find(*order_.back());
      bytes_ -= oldest->second.bytes;
      entries_.erase(oldest);
    }
  }

  size_t bytes() const {
    const std::lock_guard lock(mutex_);
    return bytes_;
  }

 private:
  using Order = std::list<const Key*>;
  struct Entry {
    Value value;
    size_t bytes;
    typename Order::iterator place;
  };

  const size_t max_bytes_;
  mutable std::mutex mutex_;
  std::map<Key, Entry> entries_;  // a tree, since clients choose the keys
  Order order_;                   // the latest first
  size_t bytes_ = 0;
};

}  // namespace nybble
