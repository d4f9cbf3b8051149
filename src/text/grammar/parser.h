// Reads bytes against a network. Like an Earley parser it follows every reading at once; equal sets
// of readings are one state, and transitions are remembered, so it grows into a DFA as it is used.
#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/network.h"

namespace nybble::grammar {

// Calls may nest this deep.
inline constexpr uint32_t kMaxDepth = 256;

class Parser {
 public:
  using State = uint32_t;
  static constexpr State kDead = 0;

  explicit Parser(const Network& network);

  State start();
  bool accepts(State state) const { return states_[state].accepts; }

  // For looking ahead. A distinct text that ends here is not remembered, so the result may allow it
  // a second time.
  State next(State state, uint8_t byte) {
    const State known = transitions_[state * 256 + byte];
    return known != kUnknown ? known : learn(state, byte);
  }
  // For the last byte of `output`, which is all that was really written.
  State read(State state, std::string_view output);

  // If the plain texts that may come next are just those up to some length, that length. It is
  // kUnbounded, or at least `enough`, if all of interest may.
  std::optional<uint32_t> room_for_plain_text(State state, uint32_t enough) const;

  // A state that allows the same next `characters`, and that recurs as a counted text grows.
  State with_any_length(State state, uint32_t characters);

  size_t bytes() const { return bytes_; }
  // A parser that knows only `kept`, which is renumbered for it.
  Parser compacted(std::span<State> kept) const;

 private:
  static constexpr State kUnknown = ~0U;
  static constexpr uint32_t kNoOffset = ~0U;

  // The distinct texts that a call has read, the latest first.
  struct Taken {
    std::shared_ptr<const Taken> earlier;
    std::string text;
    bool quoted;
    size_t total_bytes;
    mutable std::map<const Lexeme*, std::weak_ptr<const Lexeme>> remaining;
  };
  // A place on an edge. For a call, it waits for the callee to return.
  struct Item {
    const Network::Edge* edge;
    std::shared_ptr<const Lexeme> remaining;  // the edge's lexeme without the taken texts
    std::shared_ptr<const Taken> taken;
    Lexeme::Cursor cursor;  // of bytes, `length` have been read
    State callers;          // the items that wait for this call, or kDead at the top
    uint32_t offset;        // in the output, of a distinct text

    const Lexeme* lexeme() const { return remaining ? remaining.get() : edge->lexeme; }
    bool operator==(const Item&) const = default;
    size_t hash() const;
    friend size_t hash_value(const Item& item) { return item.hash(); }
  };
  struct Items {
    std::vector<Item> items;
    bool accepts = false;
    uint32_t depth = 0;
  };
  // A node that a call has reached.
  struct Arrival {
    Node node;
    State callers;
    std::shared_ptr<const Taken> taken;
  };
  struct Step;

  State learn(State state, uint8_t byte);
  State advance(State state, uint8_t byte, const std::string_view* output);
  void enter(const Network::Edge& edge, const Arrival& arrival, Step& step);
  std::shared_ptr<const Lexeme> without(const Lexeme& lexeme, const Taken& taken);
  void place(Item item, Step& step);
  State finish(Step& step);
  State intern(Items items);
  State copy_from(const Parser& source, State state, std::map<State, State>& copies);

  const Network* network_;
  std::vector<Items> states_;
  std::vector<State> transitions_;  // [state, byte]
  boost::unordered_flat_map<size_t, std::vector<State>> by_hash_;
  size_t bytes_ = 0;
};

}  // namespace nybble::grammar
