// Values as models write them: JSON, perhaps with raw newlines in its strings, or Python literals.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/reply/scanning.h"

namespace nybble {

// Rewrites one value as JSON while it arrives, and leaves what is JSON already as it is, numbers
// included. It follows strings and brackets, but does not check the value.
class LiteralReader {
 public:
  explicit LiteralReader(size_t at) : position_(at) {}

  // Reads on until the value ends, or a tag or the text's end breaks it off, or `text` is starved.
  // Returns the JSON of what it read.
  std::string read(Lookahead& text);

  size_t position() const { return position_; }
  bool complete() const { return started_ && quote_.empty() && !in_brackets(); }
  // What would complete it. Empty inside a string, or where a value is due.
  std::string missing_closers() const;

 private:
  bool in_brackets() const { return !closers_.empty(); }
  bool read_token(Lookahead& text, std::string& json);
  bool read_in_string(Lookahead& text, std::string& json);

  size_t position_;
  bool started_ = false;
  bool value_due_ = false;
  std::string quote_;    // that ends the open string
  std::string closers_;  // of the open brackets, innermost last
};

// The whole of `text` as valid JSON, if it is one value.
std::optional<std::string> literal_to_json(std::string_view text);
bool is_json(std::string_view text);

// As it is written between the quotes of a JSON string. Takes parts of characters.
std::string json_escaped(std::string_view text);

}  // namespace nybble
