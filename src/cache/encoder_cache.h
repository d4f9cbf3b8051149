// Decides which images' embeddings lie in which blocks of the encoder cache. A step may use an
// image whose embeddings are there, or have it encoded first. The least recently used give way, but
// never to another image of the same step. Steps run in order, so an earlier step needs no
// protection.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <vector>

#include "cache/prefix.h"

namespace nybble {

// An image that has tokens in a span.
struct ScheduledImage {
  int index;                    // among its sequence's
  bool encodes;                 // before this step
  std::vector<int32_t> blocks;  // of kKvBlockTokens embeddings each
};

class EncoderCache {
 public:
  explicit EncoderCache(int num_blocks);

  // The step may encode images of that many tokens in all, or one of any size.
  void begin_step(int token_budget);
  bool has(const HashedImage& image) const { return by_hash_.contains(image.hash); }
  bool can_use(const HashedImage& image) const;
  // Needs can_use. The first use of an image that has to be encoded says so.
  ScheduledImage use(const HashedImage& image, int index);

 private:
  struct Entry {
    BlockHash hash;
    std::vector<int32_t> blocks;
    int64_t last_step;
  };
  using Entries = std::list<Entry>;

  static int blocks_for(const HashedImage& image) { return ceil_div(image.length, kKvBlockTokens); }

  int num_blocks_;
  std::vector<int32_t> free_;
  Entries entries_;  // the next to be evicted first
  std::map<BlockHash, Entries::iterator> by_hash_;
  int64_t step_ = 0;
  int held_blocks_ = 0;  // by this step
  int encoded_tokens_ = 0;
  int token_budget_ = 0;
};

}  // namespace nybble
