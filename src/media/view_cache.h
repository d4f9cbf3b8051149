// The views of recent images, so that those of a history are not decoded again at every turn.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "media/views.h"

namespace nybble {

// The least recently used image goes first. Safe on any thread.
class ViewCache {
 public:
  explicit ViewCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // Empty if they are not there.
  ImageViews find(const ImageHash& hash);
  void add(const ImageHash& hash, ImageViews views);

 private:
  struct Entry {
    ImageHash hash;
    ImageViews views;
    size_t bytes;
  };

  const size_t max_bytes_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // the latest first
  std::map<ImageHash, std::list<Entry>::iterator> places_;
  size_t bytes_ = 0;
};

}  // namespace nybble
