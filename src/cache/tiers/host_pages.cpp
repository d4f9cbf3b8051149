#include "cache/tiers/host_pages.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace nybble {
namespace {

// Pinning takes about 0.3 s a GiB, so a chunk takes no longer than a decode step.
constexpr size_t kChunkBytes = size_t{32} << 20;
constexpr size_t kMaxPages = size_t{1} << 24;

}  // namespace

HostPages::HostPages(Backend& backend, const CacheLayout& layout, size_t bytes)
    : backend_(backend),
      arrays_(layout.block_arrays),
      page_bytes_(layout.block_bytes()),
      chunk_pages_(static_cast<int>(std::max<size_t>(kChunkBytes / page_bytes_, 1))),
      capacity_(static_cast<int>(std::min(bytes / page_bytes_, kMaxPages))) {}

void HostPages::grow() {
  const int pages = std::min(chunk_pages_, capacity_ - pinned_);
  DeviceMemory chunk = backend_.allocate_mapped(pages * page_bytes_);
  if (chunk == nullptr) {
    log_warning("the system pins no more memory, so the host tier of prefixes stays at {} MiB",
                pinned_ * page_bytes_ >> 20);
    capacity_ = pinned_;
    return;
  }
  chunks_.push_back(std::move(chunk));
  for (int page = 0; page < pages; ++page) free_.insert(free_.end(), pinned_++);
}

std::vector<int> HostPages::take(int count) {
  std::vector<int> pages(count);
  for (int& page : pages) page = free_.extract(free_.begin()).value();
  return pages;
}

Extents HostPages::extents(std::span<const int> pages, size_t bytes) const {
  Extents extents;
  while (!pages.empty()) {
    size_t run = 1;
    while (run < pages.size() && adjoin(pages[run - 1], pages[run])) ++run;
    const int chunk = pages.front() / chunk_pages_;
    const int pages_in_chunk = std::min(chunk_pages_, pinned_ - chunk * chunk_pages_);
    std::byte* array = chunks_[chunk].get();
    for (const size_t item_bytes : arrays_) {
      const size_t size = std::min(run * item_bytes, bytes);
      if (size > 0) extents.emplace_back(array + pages.front() % chunk_pages_ * item_bytes, size);
      bytes -= size;
      array += pages_in_chunk * item_bytes;
    }
    pages = pages.subspan(run);
  }
  return extents;
}

}  // namespace nybble
