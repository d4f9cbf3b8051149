// The pages of the KV cache: who uses each, and which tokens it holds.
//
// Published pages form a tree, in which a path spells a prefix. One that nobody uses keeps its
// contents until it is needed for others, least recently used first.
#pragma once

#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace nybble {

class PagePool {
 public:
  explicit PagePool(int pages);

  struct Match {
    std::vector<int32_t> pages;  // other tokens may follow in the last one
    int tokens = 0;
  };
  // The longest published prefix of `tokens`, to the token.
  Match find(std::string_view salt, std::span<const Token> tokens) const;

  // A page for one user to write. Needs available() > 0.
  int32_t take();
  // Adds a reader to a full page, after its predecessors.
  void share(int32_t page);
  // Gives up a page table, and empties it.
  void release(std::vector<int32_t>& table);

  // Announces that `table` holds `tokens`, of which `known` were published before. A full page that
  // the tree has already replaces its twin in `table`.
  void publish(std::string_view salt, std::span<const Token> tokens, int known,
               std::vector<int32_t>& table);
  // Makes the pages of `table`, and all that follow them, impossible to find.
  void withdraw(std::span<const int32_t> table);

  // Pages that nobody uses.
  int available() const { return static_cast<int>(free_.size() + idle_.size()); }
  bool in_use(int32_t page) const { return pages_[page].users > 0; }

 private:
  // Siblings are neighbours in this order, and the best match is next to where a key would go.
  struct Key {
    uint64_t parent = 0;  // a Page::node, or 0 for a first page
    std::string salt;     // of a first page
    std::vector<Token> tokens;
    std::strong_ordering operator<=>(const Key&) const = default;
  };
  using Tree = std::multimap<Key, int32_t>;

  struct Page {
    int users = 0;
    uint64_t node = 0;  // names these contents, and is never used again
    std::optional<Tree::iterator> entry;
    std::list<int32_t>::iterator idle_place;
  };

  Key key_at(size_t index, std::string_view salt, std::span<const Token> tokens,
             std::span<const int32_t> table) const;
  // The sibling that shares most leading tokens with `key`, and how many.
  std::pair<int32_t, int> closest(const Key& key) const;
  void unpublish(int32_t page);
  void release_page(int32_t page);

  std::vector<Page> pages_;
  Tree tree_;
  std::vector<int32_t> free_;
  std::list<int32_t> idle_;  // the next to go first; a page comes before its parent
  uint64_t nodes_ = 0;
};

}  // namespace nybble
