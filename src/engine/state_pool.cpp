#include "engine/state_pool.h"

#include <algorithm>
#include <numeric>

namespace nybble {

StatePool::StatePool(int slots) : free_(slots) { std::iota(free_.rbegin(), free_.rend(), 0); }

// Prompts tend to begin alike, so they are compared from the end.
StatePool::Saved StatePool::find(std::string_view salt, std::span<const Token> tokens) const {
  Saved best;
  for (const auto& [slot, entry] : saved_) {
    const auto length = static_cast<int>(entry.tokens.size());
    if (length <= best.tokens || length > std::ssize(tokens) || entry.salt != salt) continue;
    if (std::equal(entry.tokens.rbegin(), entry.tokens.rend(), tokens.first(length).rbegin())) {
      best = {slot, length};
    }
  }
  return best;
}

void StatePool::touch(int slot) { saved_.at(slot).last_used = ++clock_; }

int StatePool::take() {
  if (free_.empty()) {
    const auto by_worth = [&](const auto& item) { return worth(item.second); };
    forget(std::ranges::min_element(saved_, {}, by_worth)->first);
  }
  const int slot = free_.back();
  free_.pop_back();
  return slot;
}

void StatePool::release(int slot) { free_.push_back(slot); }

void StatePool::save(int slot, std::string_view salt, std::span<const Token> tokens) {
  const Saved nearest = find(salt, tokens);
  if (nearest.tokens < std::ssize(tokens)) {
    saved_[slot] = {std::string(salt), {tokens.begin(), tokens.end()}, nearest, ++clock_};
    return;
  }
  if (nearest.slot >= 0) touch(nearest.slot);
  release(slot);
}

void StatePool::withdraw(std::string_view salt, std::span<const Token> tokens) {
  for (int slot = 0; (slot = find(salt, tokens).slot) >= 0;) forget(slot);
}

// The tokens that it spares, fading with age. So a long conversation thins out its old states, and
// keeps a few from which to resume if its history is rewritten.
double StatePool::worth(const Entry& entry) const {
  const auto age = static_cast<double>(clock_ - entry.last_used + 1);
  return static_cast<double>(std::ssize(entry.tokens) - entry.fallback.tokens) / (age * age);
}

void StatePool::forget(int slot) {
  const Saved fallback = saved_.extract(slot).mapped().fallback;
  for (auto& [other, entry] : saved_) {
    if (entry.fallback.slot == slot) entry.fallback = fallback;
  }
  release(slot);
}

}  // namespace nybble
