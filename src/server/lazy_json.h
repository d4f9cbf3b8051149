// JSON text that is written a piece at a time. As a tree, a reply's log-probabilities would take
// fifty times the memory of their values, so long lists are made only as the client reads them.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "server/json.h"

namespace nybble::server {

class LazyJson {
 public:
  // Called once for each index, in order, by take().
  using Item = std::function<Json(size_t index)>;

  // Stands for a list of `count` items in the next value that is added.
  Json list(size_t count, Item item);
  void add(const Json& value);
  void add_text(std::string_view text);

  bool empty() const { return parts_.empty(); }
  // The next piece, which ends at the first item past kPieceBytes.
  std::string take();

  static constexpr size_t kPieceBytes = size_t{64} << 10;

 private:
  // Text, and then a list's items.
  struct Part {
    std::string text;
    size_t count = 0;
    Item item;
    size_t next = 0;
  };

  void add_tree(const Json& value);

  std::vector<Part> lists_;  // that are not yet placed
  std::deque<Part> parts_;
};

}  // namespace nybble::server
