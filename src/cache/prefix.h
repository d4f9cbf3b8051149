// Token prefixes, and the chained BLAKE2b hashes that name them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "base/numbers.h"
#include "ops/batch.h"

namespace nybble {

using BlockHash = std::array<uint8_t, 32>;

// The hash before the first block. It covers what, besides the tokens, decides who may share them.
BlockHash root_hash(std::string_view salt);
// `content` names an image's pixels. Only those who share `root` get the same hash for it.
BlockHash image_hash(const BlockHash& root, std::span<const uint8_t> content);

// The tokens that stand for an image. Their ids are the same for every image.
struct HashedImage {
  int offset = 0;
  int length = 0;
  BlockHash hash{};
  bool whole = false;  // its tokens see one another, so no step may end among them

  int end() const { return offset + length; }
};
// Of `images`, which are in order, those with a token in [begin, end).
std::span<const HashedImage> images_within(std::span<const HashedImage> images, int begin, int end);

// What prefixes are compared by: a token's id, or for an image's token 63 bits of its hash under a
// minus sign.
using TokenKey = int64_t;

// `hashes` starts with a root hash. Appends one for each full block of `tokens` that has none yet.
void extend_hashes(std::vector<BlockHash>& hashes, std::span<const Token> tokens,
                   std::span<const HashedImage> images = {});

struct Prefix {
  std::span<const Token> tokens;
  std::span<const BlockHash> hashes;  // [i] covers everything before block i
  std::span<const HashedImage> images;

  int size() const { return static_cast<int>(tokens.size()); }
  int num_blocks() const { return ceil_div(size(), kKvBlockTokens); }
  // At most that many.
  Prefix first(int count) const { return {tokens.first(std::min(count, size())), hashes, images}; }

  // The last block, which may be full, and the hash before it. Together they name the prefix.
  int last_block() const { return std::max(num_blocks() - 1, 0); }
  std::vector<TokenKey> tail() const;
  const BlockHash& parent() const { return hashes[last_block()]; }
  // The hash after the last block, if that is full and has been hashed.
  std::optional<BlockHash> whole_hash() const {
    if (size() % kKvBlockTokens != 0 || num_blocks() >= std::ssize(hashes)) return std::nullopt;
    return hashes[num_blocks()];
  }

  bool operator==(const Prefix& other) const {
    return parent() == other.parent() && tail() == other.tail();
  }
};

}  // namespace nybble
