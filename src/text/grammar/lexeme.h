// A set of texts with bounds on their length, read a byte at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "text/grammar/patterns.h"

namespace nybble::grammar {

// How a text's characters are written.
enum class Spelling : uint8_t {
  utf8,
  json,          // as between the quotes of a JSON string, with any escapes
  json_minimal,  // the same, escaping only what must be
};

// A character that means nothing to JSON, to a call's tags or to a pattern's dot. Nearly all tokens
// hold only these, so that most of a mask inside a string is known in advance.
constexpr bool is_plain(char32_t code) {
  return code >= ' ' && code != '"' && code != '\\' && code != '<' && code != 0x2028 &&
         code != 0x2029;
}

class Lexeme {
 public:
  // A place from which the text can still be finished.
  struct Cursor {
    uint32_t state = 0;
    uint32_t length = 0;  // characters so far, counted only as far as the bounds need
    // A character that is under way: its bits so far, the bytes read of it, and its size in UTF-8,
    // which is 0 for an escape.
    uint32_t bits = 0;
    uint16_t read = 0;
    uint16_t size = 0;
    bool operator==(const Cursor&) const = default;
  };

  Lexeme(BoundedTexts texts, Spelling spelling);

  const BoundedTexts& texts() const { return texts_; }
  Spelling spelling() const { return spelling_; }
  bool empty() const { return texts_.texts->empty() || !can_finish(0, 0); }
  // The number of its texts, or `limit` if there are more.
  uint32_t count(uint32_t limit) const;

  std::optional<Cursor> next(Cursor cursor, uint8_t byte) const;
  bool complete(const Cursor& cursor) const;
  // If any plain characters may come next, how many of them may: kUnbounded, or an exact number.
  std::optional<uint32_t> room_for_plain_text(const Cursor& cursor) const;
  // A cursor that allows the same next `characters`, and is the same for all that are far from the
  // bounds on the length.
  Cursor with_any_length(Cursor cursor, uint32_t characters) const;

 private:
  // What a state allows of the texts that are plain characters alone.
  enum class Plain : uint8_t { some, all_begin_a_text, all_accepted };

  void find_lengths();
  void find_plain_states();
  bool can_finish(uint32_t state, uint32_t length) const;
  uint32_t longer(uint32_t length) const;
  bool allows_one_of(const Cursor& cursor, char32_t first, char32_t last, bool escaped) const;
  std::optional<Cursor> take(const Cursor& cursor, char32_t code, bool escaped) const;
  std::optional<Cursor> begin_character(Cursor cursor, uint8_t byte) const;
  std::optional<Cursor> settle_utf8(Cursor cursor) const;
  std::optional<Cursor> continue_escape(Cursor cursor, uint8_t byte) const;
  std::optional<Cursor> settle_escape(const Cursor& cursor) const;

  BoundedTexts texts_;
  Spelling spelling_;
  // beyond_[k][state]: by how much the shortest ending of at least k characters exceeds k. From row
  // `cycle_start_` on, the rows repeat.
  std::vector<std::vector<uint32_t>> beyond_;
  size_t cycle_start_ = 0;
  uint32_t longest_ending_ = 0;  // the largest of row 0
  std::vector<Plain> plain_;
};

}  // namespace nybble::grammar
