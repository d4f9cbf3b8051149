#include "cli/eval_text.h"

#include <algorithm>

#include "base/error.h"
#include "base/text_file.h"

namespace nybble::cli {
namespace {

// What the tokenizer puts before a text.
std::vector<Token> opening_tokens(const Tokenizer& tokenizer) {
  const std::vector<Token> bare = tokenizer.encode("a", false);
  std::vector<Token> framed = tokenizer.encode("a", true);
  framed.erase(std::search(framed.begin(), framed.end(), bare.begin(), bare.end()), framed.end());
  return framed;
}

}  // namespace

std::string read_plain_text(const std::string& path) {
  const std::string saved = read_text_file(path, kMaxTextBytes);
  std::string text;
  for (size_t at = 0; at < saved.size(); ++at) {
    if (saved[at] != '\r') {
      text += saved[at];
    } else if (saved[at + 1] != '\n') {
      text += '\n';
    }
  }
  return text;
}

Windows cut_windows(const Tokenizer& tokenizer, std::string_view text, int window,
                    size_t max_tokens) {
  const std::vector<Token> opening = opening_tokens(tokenizer);
  if (std::ssize(opening) >= window) {
    fail("a window of {} tokens has no room for text; raise --window", window);
  }
  std::vector<Token> tokens = tokenizer.encode(text, false);
  tokens.resize(std::min(tokens.size(), max_tokens));
  const size_t step = window - opening.size();
  Windows windows;
  for (size_t first = 0; first < tokens.size(); first += step) {
    std::vector<Token> prompt = opening;
    prompt.insert(prompt.end(), tokens.begin() + first,
                  tokens.begin() + std::min(first + step, tokens.size()));
    if (prompt.size() > 1) windows.push_back(std::move(prompt));
  }
  return windows;
}

}  // namespace nybble::cli
