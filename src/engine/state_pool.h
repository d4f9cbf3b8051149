// The slots of recurrent state. One that no sequence uses can keep the state after some prefix,
// which is the only place from which a hybrid model can resume.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace nybble {

class StatePool {
 public:
  explicit StatePool(int slots);

  struct Saved {
    int slot = -1;
    int tokens = 0;
  };
  // The state after the longest prefix of `tokens` that has one.
  Saved find(std::string_view salt, std::span<const Token> tokens) const;
  // Marks a saved state as just used.
  void touch(int slot);

  // A slot to write, at the cost of a saved state if none is free. Needs available() > 0.
  int take();
  void release(int slot);
  // Releases a slot that holds the state after `tokens`, for later sequences to find.
  void save(int slot, std::string_view salt, std::span<const Token> tokens);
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
  };

  double worth(const Entry& entry) const;
  void forget(int slot);

  std::vector<int> free_;
  std::map<int, Entry> saved_;  // by slot
  int64_t clock_ = 0;           // counts saves and uses
};

}  // namespace nybble
