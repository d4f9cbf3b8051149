#include "frontend/prompt_tokens.h"

#include <algorithm>

namespace nybble {

void PromptTokens::truncate(int64_t kept, bool right, std::span<const Token> added) {
  if (std::ssize(tokens) <= kept) return;
  if (std::ssize(added) > kept) added = {};
  const int64_t leading = std::ranges::mismatch(added, tokens).in1 - added.begin();
  const int64_t trailing = std::ssize(added) - leading;
  int64_t first = right ? kept - trailing : leading;
  int64_t end = first + std::ssize(tokens) - kept;
  std::erase_if(images, [&](const Image& image) {
    if (image.end <= first || image.begin >= end) return false;
    first = std::min(first, image.begin);
    end = std::max(end, image.end);
    return true;
  });
  tokens.erase(tokens.begin() + first, tokens.begin() + end);
  for (Image& image : images) {
    if (image.begin >= end)
      image = {image.begin - (end - first), image.end - (end - first), image.source};
  }
}

}  // namespace nybble
