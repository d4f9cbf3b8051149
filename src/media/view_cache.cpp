#include "media/view_cache.h"

#include <utility>

namespace nybble {

ImageViews ViewCache::find(const ImageHash& hash) {
  const std::lock_guard lock(mutex_);
  const auto place = places_.find(hash);
  if (place == places_.end()) return {};
  entries_.splice(entries_.begin(), entries_, place->second);
  return place->second->views;
}

void ViewCache::add(const ImageHash& hash, ImageViews views) {
  size_t bytes = 0;
  for (const auto& view : views) bytes += view->pixels.rgb.size();
  const std::lock_guard lock(mutex_);
  if (bytes > max_bytes_ || places_.contains(hash)) return;
  entries_.push_front({hash, std::move(views), bytes});
  places_.emplace(hash, entries_.begin());
  for (bytes_ += bytes; bytes_ > max_bytes_; entries_.pop_back()) {
    bytes_ -= entries_.back().bytes;
    places_.erase(entries_.back().hash);
  }
}

}  // namespace nybble
