// Python's string operations, on valid UTF-8. Positions and widths count characters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/utf8.h"

namespace nybble::jinja {

using Pieces = std::vector<std::string_view>;
enum class Ends { kLeft, kRight, kBoth };

// Appends within the limit on the size of a text.
void append(std::string& text, std::string_view more);
void append(MarkedText& text, const MarkedText& source, std::string_view part);
void append(MarkedText& text, const MarkedText& more);
std::string repeat(std::string_view text, size_t times);

std::string_view take_char(std::string_view& text);
std::string_view skip_chars(std::string_view text, size_t count);
// Byte offsets, or npos. Linear in the two sizes, whatever the texts.
size_t find_text(std::string_view text, std::string_view part);
size_t find_last_text(std::string_view text, std::string_view part);

bool is_space(char32_t code);
bool is_printable(char32_t code);
bool is_digit(char32_t code);
bool is_letter(char32_t code);
bool is_lower(std::string_view text);
bool is_upper(std::string_view text);

// Without `characters` or `separator`, these work on white space. A negative count has no limit.
std::string_view strip(std::string_view text, Ends ends,
                       std::optional<std::string_view> characters = {});
Pieces split(std::string_view text, std::optional<std::string_view> separator, int64_t max_splits,
             Ends from);
Pieces split_lines(std::string_view text, bool keep_ends);
MarkedText replace(const MarkedText& source, std::string_view old_part, const MarkedText& new_part,
                   int64_t count = -1);

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
std::string capitalize(std::string_view text);
std::string to_title(std::string_view text);
std::string escape_html(std::string_view text);

}  // namespace nybble::jinja
