#include "cache/encoder_cache.h"

#include <algorithm>
#include <numeric>

namespace nybble {

EncoderCache::EncoderCache(int num_blocks) : num_blocks_(num_blocks), free_(num_blocks) {
  std::iota(free_.begin(), free_.end(), 0);
}

void EncoderCache::begin_step(int token_budget) {
  ++step_;
  held_blocks_ = encoded_tokens_ = 0;
  token_budget_ = token_budget;
}

bool EncoderCache::can_use(const HashedImage& image) const {
  return has(image) || (held_blocks_ + blocks_for(image) <= num_blocks_ &&
                        (encoded_tokens_ == 0 || encoded_tokens_ + image.length <= token_budget_));
}

ScheduledImage EncoderCache::use(const HashedImage& image, int index) {
  const auto [found, is_new] = by_hash_.try_emplace(image.hash);
  if (is_new) {
    const int count = blocks_for(image);
    for (; std::ssize(free_) < count; entries_.pop_front()) {
      free_.insert(free_.end(), entries_.front().blocks.begin(), entries_.front().blocks.end());
      by_hash_.erase(entries_.front().hash);
    }
    // Blocks in a row make one copy.
    std::ranges::sort(free_);
    found->second =
        entries_.insert(entries_.end(), {image.hash, {free_.begin(), free_.begin() + count}, 0});
    free_.erase(free_.begin(), free_.begin() + count);
    encoded_tokens_ += image.length;
  }
  Entry& entry = *found->second;
  entries_.splice(entries_.end(), entries_, found->second);
  if (entry.last_step != step_) held_blocks_ += blocks_for(image);
  entry.last_step = step_;
  return {index, is_new, entry.blocks};
}

}  // namespace nybble
