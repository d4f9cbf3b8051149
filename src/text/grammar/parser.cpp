#include "text/grammar/parser.h"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <tuple>
#include <utility>

#include "base/json.h"

namespace nybble::grammar {
namespace {

using Kind = Network::Edge::Kind;

// Each distinct text costs an automaton of those before it. Past this many bytes of them, repeats
// are left to the check of the finished answer.
constexpr size_t kMaxTakenBytes = 2048;
// One mask adds a few hundred states, and the matcher drops them between masks.
constexpr size_t kMaxBytes = size_t{64} << 20;

bool may_begin_with_plain_text(const Lexeme& lexeme, const Lexeme::Cursor& cursor) {
  if (cursor.read > 0) return true;
  const auto& edges = lexeme.texts().texts->states[cursor.state].edges;
  return !edges.empty() && edges.back().last >= ' ';
}

}  // namespace

// The work of one byte.
struct Parser::Step {
  const std::string_view* output;  // null when looking ahead
  std::vector<Arrival> arrivals;
  std::map<Node, Items> calls;  // by callee
  Items result;
};

Parser::Parser(const Network& network) : network_(&network) { intern({}); }

size_t Parser::Item::hash() const {
  return boost::hash_value(std::tuple(edge, taken.get(), cursor.state, cursor.length, cursor.bits,
                                      cursor.read, callers));
}

Parser::State Parser::start() {
  const std::string_view nothing;
  Step step{.output = &nothing, .arrivals = {{kStart, kDead}}};
  return finish(step);
}

Parser::State Parser::learn(State state, uint8_t byte) {
  const State next = advance(state, byte, nullptr);
  return transitions_[state * 256 + byte] = next;
}

Parser::State Parser::read(State state, std::string_view output) {
  const auto byte = static_cast<uint8_t>(output.back());
  return network_->has_distinct_texts() ? advance(state, byte, &output) : next(state, byte);
}

Parser::State Parser::advance(State state, uint8_t byte, const std::string_view* output) {
  Step step{.output = output};
  for (const Item& item : states_[state].items) {
    std::optional<Lexeme::Cursor> cursor;
    if (item.lexeme() != nullptr) {
      cursor = item.lexeme()->next(item.cursor, byte);
    } else if (static_cast<uint8_t>(item.edge->bytes[item.cursor.length]) == byte) {
      cursor = {.length = item.cursor.length + 1};
    }
    if (!cursor) continue;
    Item moved = item;
    moved.cursor = *cursor;
    place(std::move(moved), step);
  }
  return step.arrivals.empty() && step.result.items.empty() ? kDead : finish(step);
}

// Keeps the item if its edge can read on, and leaves the edge if it can be left.
void Parser::place(Item item, Step& step) {
  const Network::Edge& edge = *item.edge;
  const bool complete = item.lexeme() != nullptr ? item.lexeme()->complete(item.cursor)
                                                 : item.cursor.length == edge.bytes.size();
  if (complete) step.arrivals.push_back({edge.target, item.callers, item.taken});
  if (complete && step.output != nullptr && item.offset != kNoOffset) {
    std::string text(step.output->substr(item.offset, kMaxTakenBytes));
    const size_t total = (item.taken ? item.taken->total_bytes : 0) + text.size() + 1;
    if (total <= kMaxTakenBytes) {
      const bool quoted = item.lexeme()->spelling() != Spelling::utf8;
      if (quoted) text = Json::try_parse('"' + text + '"').value().text();
      bytes_ += sizeof(Taken) + text.size();
      step.arrivals.back().taken =
          std::make_shared<Taken>(Taken{item.taken, std::move(text), quoted, total});
    }
  }
  if (item.lexeme() != nullptr || !complete) step.result.items.push_back(std::move(item));
}

void Parser::enter(const Network::Edge& edge, const Arrival& arrival, Step& step) {
  Item item{&edge, nullptr, arrival.taken, {}, arrival.callers, kNoOffset};
  if (edge.kind == Kind::call) {
    Items& callers = step.calls[edge.callee];
    callers.depth = std::max(callers.depth, states_[item.callers].depth + 1);
    callers.items.push_back(std::move(item));
    return;
  }
  if (edge.distinct && step.output != nullptr) item.offset = step.output->size();
  if (edge.distinct && item.taken != nullptr) {
    item.remaining = without(*edge.lexeme, *item.taken);
    if (item.remaining->empty()) return;
  }
  place(std::move(item), step);
}

std::shared_ptr<const Lexeme> Parser::without(const Lexeme& lexeme, const Taken& taken) {
  if (auto known = taken.remaining[&lexeme].lock()) return known;
  std::vector<std::string> texts;
  for (const Taken* each = &taken; each != nullptr; each = each->earlier.get()) {
    if (each->quoted == (lexeme.spelling() != Spelling::utf8)) texts.push_back(each->text);
  }
  BoundedTexts left = lexeme.texts();
  left.texts = difference(left.texts, listed_texts(texts));
  bytes_ += left.texts->states.size() * 128;
  auto remaining = std::make_shared<const Lexeme>(left, lexeme.spelling());
  taken.remaining[&lexeme] = remaining;
  return remaining;
}

// All calls of one callee that begin at this byte become one, with a set of callers. The readings
// of nested choices therefore add up, and do not multiply.
Parser::State Parser::finish(Step& step) {
  boost::unordered_flat_set<std::tuple<Node, State, const Taken*>> seen;
  while (!step.arrivals.empty()) {
    const Arrival arrival = std::move(step.arrivals.back());
    step.arrivals.pop_back();
    if (seen.emplace(arrival.node, arrival.callers, arrival.taken.get()).second) {
      for (const Network::Edge& edge : network_->edges(arrival.node)) enter(edge, arrival, step);
      if (arrival.node == kReturn) {
        step.result.accepts = step.result.accepts || arrival.callers == kDead;
        for (const Item& caller : states_[arrival.callers].items) {
          step.arrivals.push_back({caller.edge->target, caller.callers, caller.taken});
        }
      }
    }
    if (!step.arrivals.empty()) continue;
    for (auto& [callee, callers] : std::exchange(step.calls, {})) {
      if (callers.depth <= kMaxDepth) step.arrivals.push_back({callee, intern(std::move(callers))});
    }
  }
  return intern(std::move(step.result));
}

Parser::State Parser::intern(Items items) {
  std::ranges::sort(items.items, {}, [](const Item& item) {
    return std::tuple(item.edge, item.callers, item.cursor.state, item.cursor.length);
  });
  items.items.erase(std::unique(items.items.begin(), items.items.end()), items.items.end());
  std::vector<State>& candidates = by_hash_[boost::hash_value(items.items)];
  for (const State state : candidates) {
    if (states_[state].items == items.items && states_[state].accepts == items.accepts)
      return state;
  }
  bytes_ += 256 * sizeof(State) + items.items.capacity() * sizeof(Item) + 128;
  if (bytes_ > kMaxBytes) fail("it has too many readings at once; make it less ambiguous");
  candidates.push_back(states_.size());
  states_.push_back(std::move(items));
  transitions_.resize(states_.size() * 256, kUnknown);
  return candidates.back();
}

// What follows a lexeme of bounded length that takes any plain text is a quote or a newline, so a
// plain token cannot go past its end.
std::optional<uint32_t> Parser::room_for_plain_text(State state, uint32_t enough) const {
  uint32_t longest = 0;
  bool exact = true;
  for (const Item& item : states_[state].items) {
    if (item.lexeme() == nullptr) {
      exact = exact && !is_plain(static_cast<uint8_t>(item.edge->bytes[item.cursor.length]));
    } else if (const auto room = item.lexeme()->room_for_plain_text(item.cursor)) {
      longest = std::max(longest, *room);
    } else {
      exact = exact && !may_begin_with_plain_text(*item.lexeme(), item.cursor);
    }
  }
  return exact || longest >= enough ? std::optional(longest) : std::nullopt;
}

Parser::State Parser::with_any_length(State state, uint32_t characters) {
  Items items = states_[state];
  for (Item& item : items.items) {
    if (const Lexeme* own = item.lexeme())
      item.cursor = own->with_any_length(item.cursor, characters);
  }
  return intern(std::move(items));
}

Parser Parser::compacted(std::span<State> kept) const {
  Parser fresh(*network_);
  std::map<State, State> copies = {{kDead, kDead}};
  for (State& state : kept) state = fresh.copy_from(*this, state, copies);
  return fresh;
}

Parser::State Parser::copy_from(const Parser& source, State state, std::map<State, State>& copies) {
  if (const auto found = copies.find(state); found != copies.end()) return found->second;
  Items items = source.states_[state];
  for (Item& item : items.items) item.callers = copy_from(source, item.callers, copies);
  return copies[state] = intern(std::move(items));
}

}  // namespace nybble::grammar
