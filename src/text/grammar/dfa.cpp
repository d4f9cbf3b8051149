#include "text/grammar/dfa.h"

#include <algorithm>

#include "text/utf8.h"

namespace nybble::grammar {
namespace {

constexpr size_t kMaxStates = size_t{1} << 18;
constexpr size_t kMaxEdges = size_t{1} << 21;
constexpr char32_t kFirstSurrogate = 0xD800;
constexpr char32_t kLastSurrogate = 0xDFFF;

// `keep(in_a, in_b)` says which texts the result holds. It is false for a text in neither.
Texts combine(const Dfa& a, const Dfa& b, bool (*keep)(bool, bool)) {
  using Pair = std::pair<uint32_t, uint32_t>;
  return explore(Pair{a.start(), b.start()}, [&](const Pair& pair, const auto& edge) {
    std::vector<char32_t> boundaries;
    a.add_boundaries(pair.first, boundaries);
    b.add_boundaries(pair.second, boundaries);
    for (const auto& [first, last] : ranges_between(std::move(boundaries))) {
      const Pair next{a.next(pair.first, first), b.next(pair.second, first)};
      const bool in_a = next.first != kNoState;
      const bool in_b = next.second != kNoState;
      if (keep(in_a, false) || keep(false, in_b) || keep(in_a, in_b)) edge(first, last, next);
    }
    return keep(a.accepts(pair.first), b.accepts(pair.second));
  });
}

}  // namespace

uint32_t Dfa::next(uint32_t state, char32_t code) const {
  if (state == kNoState) return kNoState;
  const std::vector<Edge>& edges = states[state].edges;
  const auto edge = std::ranges::lower_bound(edges, code, {}, &Edge::last);
  return edge != edges.end() && edge->first <= code ? edge->target : kNoState;
}

bool Dfa::contains(std::string_view utf8) const {
  uint32_t state = start();
  while (!utf8.empty()) {
    const Utf8Char first = first_char(utf8);
    state = next(state, first.code);
    utf8.remove_prefix(first.size);
  }
  return accepts(state);
}

void Dfa::add_boundaries(uint32_t state, std::vector<char32_t>& boundaries) const {
  if (state == kNoState) return;
  for (const Edge& edge : states[state].edges) {
    boundaries.push_back(edge.first);
    boundaries.push_back(edge.last + 1);
  }
}

std::vector<std::vector<uint32_t>> Dfa::predecessors() const {
  std::vector<std::vector<uint32_t>> before(states.size());
  for (uint32_t state = 0; state < states.size(); ++state) {
    for (const Edge& edge : states[state].edges) {
      std::vector<uint32_t>& known = before[edge.target];
      if (known.empty() || known.back() != state) known.push_back(state);
    }
  }
  return before;
}

uint32_t DfaBuilder::add_state() {
  if (dfa_.states.size() == kMaxStates) {
    throw TooComplex(format_text("it needs over {} states; make it simpler", kMaxStates));
  }
  dfa_.states.emplace_back();
  return dfa_.states.size() - 1;
}

void DfaBuilder::add_edge(uint32_t from, char32_t first, char32_t last, uint32_t to) {
  if (first <= kLastSurrogate && last >= kFirstSurrogate) {
    if (first < kFirstSurrogate) add_edge(from, first, kFirstSurrogate - 1, to);
    if (last > kLastSurrogate) add_edge(from, kLastSurrogate + 1, last, to);
    return;
  }
  std::vector<Dfa::Edge>& edges = dfa_.states[from].edges;
  if (!edges.empty() && edges.back().target == to && edges.back().last + 1 == first) {
    edges.back().last = last;
    return;
  }
  if (++edges_ > kMaxEdges) {
    throw TooComplex(format_text("it needs over {} transitions; make it simpler", kMaxEdges));
  }
  edges.push_back({first, last, to});
}

// Drops the states from which nothing is accepted.
Texts DfaBuilder::finish() {
  const std::vector<std::vector<uint32_t>> before = dfa_.predecessors();
  std::vector<bool> live(dfa_.states.size());
  std::vector<uint32_t> work;
  for (uint32_t state = 0; state < live.size(); ++state) {
    if (dfa_.accepts(state)) work.push_back(state);
  }
  while (!work.empty()) {
    const uint32_t state = work.back();
    work.pop_back();
    if (live[state]) continue;
    live[state] = true;
    work.insert(work.end(), before[state].begin(), before[state].end());
  }

  auto trimmed = std::make_shared<Dfa>();
  if (live.empty() || !live.front()) return trimmed;
  std::vector<uint32_t> renumbered(live.size());
  for (uint32_t state = 0; state < live.size(); ++state) {
    if (!live[state]) continue;
    renumbered[state] = trimmed->states.size();
    trimmed->states.push_back(std::move(dfa_.states[state]));
  }
  for (Dfa::State& state : trimmed->states) {
    std::erase_if(state.edges, [&](const Dfa::Edge& edge) { return !live[edge.target]; });
    for (Dfa::Edge& edge : state.edges) edge.target = renumbered[edge.target];
  }
  return trimmed;
}

std::vector<std::pair<char32_t, char32_t>> ranges_between(std::vector<char32_t> boundaries) {
  boundaries.push_back(0);
  boundaries.push_back(kLastChar + 1);
  std::ranges::sort(boundaries);
  std::vector<std::pair<char32_t, char32_t>> ranges;
  for (size_t index = 1; index < boundaries.size(); ++index) {
    if (boundaries[index - 1] == boundaries[index]) continue;
    ranges.emplace_back(boundaries[index - 1], boundaries[index] - 1);
  }
  return ranges;
}

Texts any_text() { return texts_of_length(0, kUnbounded); }

Texts no_text() { return std::make_shared<Dfa>(); }

// A trie. In the order of their UTF-8, each text adds its edges after those of the texts before it.
Texts listed_texts(std::span<const std::string> utf8) {
  std::vector<std::string_view> sorted(utf8.begin(), utf8.end());
  std::ranges::sort(sorted);
  DfaBuilder builder;
  const uint32_t root = builder.add_state();
  std::vector<std::pair<char32_t, uint32_t>> path;
  for (std::string_view text : sorted) {
    uint32_t state = root;
    for (size_t depth = 0; !text.empty(); ++depth) {
      const Utf8Char first = first_char(text);
      text.remove_prefix(first.size);
      if (depth == path.size() || path[depth].first != first.code) {
        path.resize(depth);
        path.emplace_back(first.code, builder.add_state());
        builder.add_edge(state, first.code, first.code, path.back().second);
      }
      state = path[depth].second;
    }
    builder.accept(state);
  }
  return builder.finish();
}

Texts texts_of_length(uint32_t min, uint32_t max) {
  return explore(0U, [&](uint32_t length, const auto& edge) {
    if (length < max)
      edge(0, kLastChar, max == kUnbounded ? std::min(length + 1, min) : length + 1);
    return length >= min;
  });
}

Texts intersection(const Texts& a, const Texts& b) {
  return combine(*a, *b, [](bool in_a, bool in_b) { return in_a && in_b; });
}

Texts union_of(const Texts& a, const Texts& b) {
  return combine(*a, *b, [](bool in_a, bool in_b) { return in_a || in_b; });
}

Texts difference(const Texts& a, const Texts& b) {
  return combine(*a, *b, [](bool in_a, bool in_b) { return in_a && !in_b; });
}

Texts complement(const Texts& texts) { return difference(any_text(), texts); }

}  // namespace nybble::grammar
