// Turns the bytes of output tokens into text that is safe to send: whole characters, and nothing
// that may yet turn out to be part of a stop string.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/utf8.h"

namespace nybble {

class OutputText {
 public:
  // Stop strings are valid UTF-8 and not empty.
  OutputText(std::vector<std::string> stops, bool include_stop);

  // The text that has become safe. With `may_stop`, the text ends at the first stop string that
  // these bytes complete, and stop_string() names it.
  std::string push(std::string_view bytes, bool may_stop);
  // What was held back, when the output ends for any reason.
  std::string finish();

  const std::optional<std::string>& stop_string() const { return stop_string_; }

 private:
  bool cut_at_stop(size_t old_size);
  size_t first_unsafe_byte() const;

  std::vector<std::string> stops_;
  bool include_stop_;
  Utf8Stream characters_;
  std::string held_;
  std::optional<std::string> stop_string_;
};

}  // namespace nybble
