// Sets of texts, as deterministic finite automata over Unicode scalar values.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace nybble::grammar {

inline constexpr char32_t kLastChar = 0x10FFFF;
inline constexpr uint32_t kNoState = ~0U;

// An automaton would be too large, or none can express what was asked.
class TooComplex : public Error {
 public:
  using Error::Error;
};

// State 0 is the start, and every state can reach one that accepts. The empty set has no state.
struct Dfa {
  struct Edge {
    char32_t first;
    char32_t last;
    uint32_t target;
  };
  struct State {
    std::vector<Edge> edges;  // ascending, and disjoint
    bool accepts = false;
  };
  std::vector<State> states;

  bool empty() const { return states.empty(); }
  uint32_t start() const { return empty() ? kNoState : 0; }
  // Both take kNoState, from which nothing is accepted.
  uint32_t next(uint32_t state, char32_t code) const;
  bool accepts(uint32_t state) const { return state != kNoState && states[state].accepts; }
  bool contains(std::string_view utf8) const;
  // Appends the characters at which the state's edges begin, and those that follow their ends.
  void add_boundaries(uint32_t state, std::vector<char32_t>& boundaries) const;
  // For each state, those that have an edge to it.
  std::vector<std::vector<uint32_t>> predecessors() const;
};

using Texts = std::shared_ptr<const Dfa>;

// Collects the states and edges of a new automaton, and throws TooComplex at the limit of its size.
class DfaBuilder {
 public:
  uint32_t add_state();
  // A state's edges come in ascending order. Surrogates are left out.
  void add_edge(uint32_t from, char32_t first, char32_t last, uint32_t to);
  void accept(uint32_t state) { dfa_.states[state].accepts = true; }
  Texts finish();

 private:
  Dfa dfa_;
  size_t edges_ = 0;
};

// The automaton whose states are the keys reachable from `start`. `expand(key, edge)` calls
// `edge(first, last, next_key)` for ascending ranges, and returns whether `key` accepts.
template <class Key, class Expand>
Texts explore(const Key& start, const Expand& expand) {
  DfaBuilder builder;
  std::map<Key, uint32_t> states = {{start, builder.add_state()}};
  std::vector<const Key*> keys = {&states.begin()->first};
  for (uint32_t state = 0; state < keys.size(); ++state) {
    const auto edge = [&](char32_t first, char32_t last, Key next) {
      const auto [found, added] = states.try_emplace(std::move(next), keys.size());
      if (added) {
        builder.add_state();
        keys.push_back(&found->first);
      }
      builder.add_edge(state, first, last, found->second);
    };
    if (expand(*keys[state], edge)) builder.accept(state);
  }
  return builder.finish();
}

// Cuts the alphabet at `boundaries`, which may repeat and come in any order.
std::vector<std::pair<char32_t, char32_t>> ranges_between(std::vector<char32_t> boundaries);

Texts any_text();
Texts no_text();
Texts listed_texts(std::span<const std::string> utf8);
Texts texts_of_length(uint32_t min, uint32_t max);  // `max` may be kUnbounded

inline constexpr uint32_t kUnbounded = ~0U;

Texts intersection(const Texts& a, const Texts& b);
Texts union_of(const Texts& a, const Texts& b);
Texts difference(const Texts& a, const Texts& b);
Texts complement(const Texts& texts);

}  // namespace nybble::grammar
