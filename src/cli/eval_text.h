// The text that `nybble eval` scores.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace nybble::cli {

inline constexpr size_t kMaxTextBytes = size_t{64} << 20;

// A file or a pipe, with "\n" for every line ending.
std::string read_plain_text(const std::string& path);

using Windows = std::vector<std::vector<Token>>;

// Cuts the first `max_tokens` of `text` into prompts of 2 to `window` tokens that do not overlap.
// Each begins with what the tokenizer puts before a text, such as Llama's BOS.
Windows cut_windows(const Tokenizer& tokenizer, std::string_view text, int window,
                    size_t max_tokens);

}  // namespace nybble::cli
