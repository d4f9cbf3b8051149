// The tags of calls, as models write them: mostly right, and now and then misspelt or broken off.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/reply/scanning.h"

namespace nybble {

inline constexpr std::string_view kParameterClose = "</parameter>";
inline constexpr int kMaxRepeats = 16;  // of a tag, that one look ahead takes in

// <function=NAME> or <parameter=NAME>.
struct OpeningTag {
  std::string name;
  size_t end = 0;
  bool known = false;  // it is one of the names that were expected
  bool whole = false;  // it has a name and its '>'
};
std::optional<OpeningTag> function_tag(Lookahead& text, size_t at,
                                       std::span<const std::string> names);
std::optional<OpeningTag> parameter_tag(Lookahead& text, size_t at,
                                        std::span<const std::string> names);

// </NAME>, whose '>' may be missing at the end of a line.
struct ClosingTag {
  std::string_view name;
  size_t end = 0;

  // Whether it looks like a tag of a call or of reasoning, rather than, say, one of HTML.
  bool resembles_markup() const;
};
std::optional<ClosingTag> closing_tag(Lookahead& text, size_t at);

// After <tool_call>, which may be missing or repeated, and the blanks that follow it.
size_t skip_call_openers(Lookahead& text, size_t at);

}  // namespace nybble
