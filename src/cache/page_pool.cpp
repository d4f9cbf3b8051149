#include "cache/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ops/batch.h"

namespace nybble {

// The free pages are a stack, so an engine that caches nothing keeps to the memory it has touched.
PagePool::PagePool(int pages) : pages_(pages), free_(pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

PagePool::Match PagePool::find(std::string_view salt, std::span<const Token> tokens) const {
  Match match;
  while (match.tokens % kKvBlockTokens == 0 && match.tokens < std::ssize(tokens)) {
    const auto [page, shared] = closest(key_at(match.pages.size(), salt, tokens, match.pages));
    if (shared == 0) break;
    match.pages.push_back(page);
    match.tokens += shared;
  }
  return match;
}

int32_t PagePool::take() {
  if (free_.empty()) {
    unpublish(idle_.front());
    free_.push_back(idle_.front());
    idle_.pop_front();
  }
  const int32_t page = free_.back();
  free_.pop_back();
  pages_[page] = {.users = 1, .node = ++nodes_};
  return page;
}

void PagePool::share(int32_t page) {
  if (pages_[page].users++ == 0) idle_.erase(pages_[page].idle_place);
}

void PagePool::release(std::vector<int32_t>& table) {
  for (; !table.empty(); table.pop_back()) release_page(table.back());
}

void PagePool::publish(std::string_view salt, std::span<const Token> tokens, int known,
                       std::vector<int32_t>& table) {
  if (known == std::ssize(tokens)) return;
  for (size_t index = known / kKvBlockTokens; index * kKvBlockTokens < tokens.size(); ++index) {
    int32_t& page = table[index];
    unpublish(page);
    Key key = key_at(index, salt, tokens, table);
    const auto [twin, shared] = closest(key);
    if (shared == kKvBlockTokens) {
      share(twin);
      release_page(std::exchange(page, twin));
    } else {
      pages_[page].entry = tree_.emplace(std::move(key), page);
    }
  }
}

void PagePool::withdraw(std::span<const int32_t> table) {
  for (const int32_t page : table) unpublish(page);
}

PagePool::Key PagePool::key_at(size_t index, std::string_view salt, std::span<const Token> tokens,
                               std::span<const int32_t> table) const {
  tokens = tokens.subspan(index * kKvBlockTokens);
  tokens = tokens.first(std::min<size_t>(tokens.size(), kKvBlockTokens));
  if (index == 0) return {0, std::string(salt), {tokens.begin(), tokens.end()}};
  return {pages_[table[index - 1]].node, {}, {tokens.begin(), tokens.end()}};
}

std::pair<int32_t, int> PagePool::closest(const Key& key) const {
  std::pair<int32_t, int> best(-1, 0);
  const auto consider = [&](Tree::const_iterator entry) {
    const auto& [other, page] = *entry;
    if (other.parent != key.parent || other.salt != key.salt) return;
    const auto shared = std::ranges::mismatch(key.tokens, other.tokens).in1 - key.tokens.begin();
    if (shared > best.second) best = {page, shared};
  };
  const auto next = tree_.lower_bound(key);
  if (next != tree_.end()) consider(next);
  if (next != tree_.begin()) consider(std::prev(next));
  return best;
}

void PagePool::unpublish(int32_t page) {
  if (const auto entry = std::exchange(pages_[page].entry, std::nullopt)) tree_.erase(*entry);
}

void PagePool::release_page(int32_t page) {
  Page& record = pages_[page];
  if (--record.users > 0) return;
  // A partly filled page is not worth keeping if a sibling begins with the same tokens.
  if (record.entry && (*record.entry)->first.tokens.size() < kKvBlockTokens) {
    auto entry = tree_.extract(*std::exchange(record.entry, std::nullopt));
    if (closest(entry.key()).second < std::ssize(entry.key().tokens)) {
      record.entry = tree_.insert(std::move(entry));
    }
  }
  if (record.entry) {
    record.idle_place = idle_.insert(idle_.end(), page);
  } else {
    free_.push_back(page);
  }
}

}  // namespace nybble
