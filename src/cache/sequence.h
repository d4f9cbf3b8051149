// A request as the scheduler and the cache see it.
#pragma once

#include <algorithm>
#include <climits>
#include <cstdint>
#include <optional>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "cache/prefix.h"

namespace nybble {

struct BlockTable {
  std::vector<int32_t> blocks;  // by position / kKvBlockTokens
  // The sequence holds the blocks from this one on. Earlier entries lie behind its window, and name
  // blocks that others may be using.
  int first = 0;
};

struct Sequence {
  // Hashes the prompt, which is best kept off the engine's thread. The images come with the hashes
  // of their content, and are salted here.
  Sequence(uint64_t sequence_id, std::vector<Token> prompt, std::string_view salt = {},
           std::vector<HashedImage> prompt_images = {})
      : id(sequence_id),
        tokens(std::move(prompt)),
        images(std::move(prompt_images)),
        hashes{root_hash(salt)} {
    for (HashedImage& image : images) image.hash = image_hash(hashes.front(), image.hash);
    extend_hashes(hashes, tokens, images);
  }

  uint64_t id;
  std::vector<Token> tokens;        // the prompt, then the output that the host has seen
  std::vector<HashedImage> images;  // none has the last token of the prompt
  int max_len = INT_MAX;            // the number of tokens at which it ends
  int reusable = INT_MAX;           // leading tokens that it need not compute itself
  std::set<int> save_points;        // prefix lengths that later prompts are likely to share
  bool invalid = false;             // what it computed must not be reused

  int computed = 0;   // leading tokens that retired steps have computed
  int scheduled = 0;  // the same with the steps in flight, if all their drafts are accepted

  // CacheManager keeps these.
  std::vector<BlockHash> hashes;   // as in Prefix
  std::vector<BlockTable> tables;  // one for each paged group
  int state_slot = -1;             // -1 while it waits
  int cached = 0;                  // leading tokens that it has put in the prefix cache
  int first_changed_block = 0;     // in any table, since it was last scheduled
  std::optional<int> hit_len;      // of the prefix hit when it was first admitted
  bool opens_turn = false;         // see StatePool
  int restores = 0;                // from the tiers, while it has waited

  int size() const { return static_cast<int>(tokens.size()); }
  // Of the known tokens. Negative while drafts are in flight.
  int unscheduled() const { return size() - scheduled; }
  Prefix prefix(int length) const { return Prefix{tokens, hashes, images}.first(length); }
  // The positions that every table covers, up to max_len.
  int capacity() const {
    int positions = max_len;
    for (const BlockTable& table : tables) {
      positions = std::min(positions, static_cast<int>(table.blocks.size()) * kKvBlockTokens);
    }
    return positions;
  }
};

}  // namespace nybble
