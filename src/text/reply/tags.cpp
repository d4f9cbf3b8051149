#include "text/reply/tags.h"

#include <algorithm>

#include "text/reply/call_parser.h"

namespace nybble {
namespace {

constexpr size_t kLongestTagWord = 32;

// From ` name="KEY"`, `="KEY"` or `=KEY`.
std::string_view unwrapped(std::string_view name) {
  name = trimmed(name);
  if (name.starts_with("name=")) name.remove_prefix(4);
  if (name.starts_with('=') || name.starts_with(':')) name = trimmed(name.substr(1));
  const bool quoted =
      name.size() > 2 && name.back() == name[0] && (name[0] == '"' || name[0] == '\'');
  return quoted ? name.substr(1, name.size() - 2) : name;
}

// The tag's word may be misspelt after its first three letters.
std::optional<OpeningTag> opening_tag(Lookahead& text, size_t at, std::string_view word,
                                      std::span<const std::string> names) {
  if (!text.is(at, '<') || !text.is(at + 1, word.substr(0, 3))) return std::nullopt;
  const size_t rest = text.find_any(at + 1, "=>:< \n", kLongestTagWord);
  const bool assigns = text.is(rest, '=');
  if (!assigns && text.between(at + 1, rest) != word) return std::nullopt;

  // A name that is expected may hold any byte.
  std::optional<OpeningTag> tag;
  for (const std::string& name : names) {
    const size_t end = rest + 1 + name.size();
    if (assigns && (!tag || end >= tag->end) && text.is(rest + 1, name) && text.is(end, '>')) {
      tag = {name, end + 1, true, true};
    }
  }
  if (tag) return tag;

  const size_t stop = text.find_any(rest, "><\n", kLongestToolName + 1);
  const bool closed = text.is(stop, '>');
  std::string_view name = unwrapped(text.between(rest, stop));
  size_t end = stop + (closed ? 1 : 0);
  if (const size_t gap = name.find_first_of(" ="); !closed && gap != kNowhere) {
    end = static_cast<size_t>(name.data() - text.between(0, 0).data()) + gap + 1;
    name = name.substr(0, gap);
  }
  return {{std::string(name), end, std::ranges::count(names, name) > 0, closed && !name.empty()}};
}

}  // namespace

std::optional<OpeningTag> function_tag(Lookahead& text, size_t at,
                                       std::span<const std::string> names) {
  return opening_tag(text, at, "function", names);
}

std::optional<OpeningTag> parameter_tag(Lookahead& text, size_t at,
                                        std::span<const std::string> names) {
  return opening_tag(text, at, "parameter", names);
}

bool ClosingTag::resembles_markup() const {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"par", "fun", "tool", "invo", "arg", "think"},
      [&](std::string_view start) { return name.starts_with(start); });
}

std::optional<ClosingTag> closing_tag(Lookahead& text, size_t at) {
  if (!text.is(at, "</")) return std::nullopt;
  const size_t stop = text.find_any(at + 2, "><\n`", kLongestTagWord + kLongestToolName);
  const std::string_view name = trimmed(text.between(at + 2, stop));
  if (text.is(stop, '>')) return {{name, stop + 1}};
  const bool is_word = name.size() <= kLongestTagWord && name.find(' ') == kNowhere;
  return is_word ? std::optional<ClosingTag>({name, stop}) : std::nullopt;
}

size_t skip_call_openers(Lookahead& text, size_t at) {
  for (int count = 0; count < kMaxRepeats && text.is(at, kCallOpen); ++count) {
    at = text.skip(at + kCallOpen.size());
  }
  return at;
}

}  // namespace nybble
