#include "cache/prefix.h"

#include <boost/hash2/blake2.hpp>

#include <bit>

namespace nybble {
namespace {

template <class T>
BlockHash chain(const BlockHash& parent, std::span<const T> items) {
  boost::hash2::blake2b_512 blake;
  blake.update(parent.data(), parent.size());
  if (!items.empty()) blake.update(items.data(), items.size_bytes());
  BlockHash hash;
  std::ranges::copy_n(blake.result().begin(), hash.size(), hash.begin());
  return hash;
}

}  // namespace

// No block's parent is zero, so no salt can pose as the middle of another's prefix.
BlockHash root_hash(std::string_view salt) { return chain({}, std::span(salt)); }

BlockHash image_hash(const BlockHash& root, std::span<const uint8_t> content) {
  return chain(root, content);
}

std::span<const HashedImage> images_within(std::span<const HashedImage> images, int begin,
                                           int end) {
  const auto first = std::ranges::upper_bound(images, begin, {}, &HashedImage::end);
  if (begin >= end) return {};
  return {first, std::ranges::lower_bound(first, images.end(), end, {}, &HashedImage::offset)};
}

// A block of text is hashed as its ids, which take half the time.
void extend_hashes(std::vector<BlockHash>& hashes, std::span<const Token> tokens,
                   std::span<const HashedImage> images) {
  while (hashes.size() * kKvBlockTokens <= tokens.size()) {
    const int end = static_cast<int>(hashes.size()) * kKvBlockTokens;
    const Prefix prefix{tokens.first(end), hashes, images};
    hashes.push_back(images_within(images, end - kKvBlockTokens, end).empty()
                         ? chain(hashes.back(), prefix.tokens.last(kKvBlockTokens))
                         : chain<TokenKey>(hashes.back(), prefix.tail()));
  }
}

std::vector<TokenKey> Prefix::tail() const {
  const int start = last_block() * kKvBlockTokens;
  std::vector<TokenKey> keys(tokens.begin() + start, tokens.end());
  for (const HashedImage& image : images_within(images, start, size())) {
    const auto words = std::bit_cast<std::array<TokenKey, 4>>(image.hash);
    for (int i = std::max(image.offset, start); i < std::min(image.end(), size()); ++i) {
      keys[i - start] = words[(i - image.offset) % words.size()] | INT64_MIN;
    }
  }
  return keys;
}

}  // namespace nybble
