// The slots of recurrent state. One that no sequence uses can keep the state after some prefix,
// which is the only place from which a hybrid model can resume. The last slots may lie in host
// memory, where they only keep such snapshots.
//
// Two of a conversation's states matter most. The next request resumes from the end of its latest
// prompt. Chat templates drop a tool loop's reasoning at the next user message, which then resumes
// from its turn: the end of the last prompt that began the conversation or rewrote its history.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace nybble {

class StatePool {
 public:
  explicit StatePool(int slots, int host_slots = 0);

  struct Saved {
    int slot = -1;
    int tokens = 0;
  };
  // The state after the longest prefix of `tokens` that has one.
  Saved find(std::string_view salt, std::span<const Token> tokens) const;
  // Marks a saved state as just used, and the turn that it belongs to.
  void touch(int slot);
  // Notes a new prompt that resumes after `resumed` tokens. Returns whether it opens a turn, which
  // it does unless it extends a conversation's latest prompt.
  bool begin_prompt(std::string_view salt, std::span<const Token> tokens, int resumed);

  struct Seat {
    int slot;
    int moved_to = -1;  // where the state that `slot` holds now must be copied first, if anywhere
  };
  // A slot for a sequence, at the cost of a saved state if none is free. Slot `source`, unless it
  // is -1, keeps its content until the sequence has copied it.
  Seat take_on_device(int source);
  void release(int slot);
  // Releases a slot that holds the state after `tokens`, for later sequences to find.
  void save(int slot, std::string_view salt, std::span<const Token> tokens);

  struct Role {
    bool latest = false;
    bool turn = false;
  };
  // Returns the slot to copy the state after `tokens` to, or -1 if that is not worth one.
  int save_prompt(std::string_view salt, std::span<const Token> tokens, Role role);
  // Forgets the states after every prefix of `tokens`.
  void withdraw(std::string_view salt, std::span<const Token> tokens);

  // Slots that no sequence uses.
  int available() const { return static_cast<int>(free_.size() + saved_.size()); }

 private:
  struct Entry {
    std::string salt;
    std::vector<Token> tokens;
    Saved fallback;  // from where these tokens would be computed again without this entry
    int64_t last_used = 0;
    Role role;
  };
  // Enough to recognize a conversation's latest prompt when its state is gone. It only guides
  // which states to keep.
  struct Trace {
    std::string salt;
    size_t length;
    std::vector<Token> tail;
    int64_t saved_at;

    bool begins(std::string_view prompt_salt, std::span<const Token> prompt) const;
  };

  bool is_on_host(int slot) const { return slot >= device_slots_; }
  bool is_recent(int64_t time) const;
  int turn_of(int slot) const;  // -1 if it has none
  double worth(const Entry& entry) const;
  int least_needed(int spared) const;
  int take_free();
  void forget(int slot);
  void move(int from, int to);

  int device_slots_;
  std::vector<int> free_;
  std::map<int, Entry> saved_;  // by slot
  std::deque<Trace> traces_;    // oldest first
  int64_t clock_ = 0;           // counts saves and uses
};

}  // namespace nybble
