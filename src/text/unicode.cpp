#include "text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "text/utf8.h"

namespace nybble {
namespace {

struct Range {
  char32_t first;
  char32_t last;
};

// Characters added after Unicode 9 that have a combining class or take part in a composition.
// Unicode never changes how an existing character normalizes, so leaving these alone is all that
// separates version 9 from utf8proc's.
constexpr Range kAfterUnicode9[] = {
    {0x7FD, 0x7FD},     {0x897, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},
    {0xC3C, 0xC3C},     {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},
    {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0x105C0, 0x105FF},
    {0x10D00, 0x10D8F}, {0x10E80, 0x10FFF}, {0x11070, 0x11070}, {0x1133B, 0x1133B},
    {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x1184F}, {0x11900, 0x11AAF},
    {0x11D00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1},
    {0x1E030, 0x1E7FF}};

bool is_after_unicode_9(char32_t code) {
  const Range* range = std::partition_point(std::begin(kAfterUnicode9), std::end(kAfterUnicode9),
                                            [&](const Range& r) { return r.last < code; });
  return range != std::end(kAfterUnicode9) && range->first <= code;
}

using Codes = std::vector<utf8proc_int32_t>;

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

void append_decomposed(Codes& codes, char32_t code) {
  std::array<utf8proc_int32_t, 8> parts{};  // A canonical decomposition has at most 4.
  const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(),
                                             parts.size(), UTF8PROC_DECOMPOSE, nullptr);
  codes.insert(codes.end(), parts.begin(), parts.begin() + count);
}

// utf8proc's own reordering is quadratic in the length of a run of marks.
void order_marks(Codes& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    if (end - run > 1) {
      std::stable_sort(run, end,
                       [](auto a, auto b) { return combining_class(a) < combining_class(b); });
    }
    run = end;
  }
}

void flush_composed(Codes& codes, std::string& text) {
  order_marks(codes);
  codes.resize(
      utf8proc_normalize_utf32(codes.data(), std::ssize(codes),
                               static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  for (const utf8proc_int32_t code : codes) append_utf8(text, code);
  codes.clear();
}

}  // namespace

bool is_white_space(char32_t code) {
  if (code < 0x80) return code == ' ' || (code >= '\t' && code <= '\r');
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return code == 0x85 || (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool is_number(char32_t code) {
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO;
}

std::string to_nfc(std::string_view text) {
  const auto is_ascii = [&](size_t at) { return at == text.size() || (text[at] & 0x80) == 0; };
  std::string result;
  result.reserve(text.size());
  Codes codes;
  for (size_t at = 0; at < text.size();) {
    const Utf8Char next = first_char(text.substr(at));
    if ((is_ascii(at) && is_ascii(at + 1)) || is_after_unicode_9(next.code)) {
      if (!codes.empty()) flush_composed(codes, result);
      append_utf8(result, next.code);
    } else {
      append_decomposed(codes, next.code);
    }
    at += next.size;
  }
  flush_composed(codes, result);
  return result;
}

}  // namespace nybble
