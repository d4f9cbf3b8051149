// A prompt's tokens, which know where its images lie.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace nybble {

struct ImageSource;

struct PromptTokens {
  // With all of its views, and the tokens between them.
  struct Image {
    int64_t begin;
    int64_t end;
    const ImageSource* source;
  };

  std::vector<Token> tokens;
  std::vector<Image> images;

  // Leaves at most `kept`, as an image that the cut would split goes as a whole. The `added`
  // tokens, which the tokenizer has put around the text, stay if they fit.
  void truncate(int64_t kept, bool right = false, std::span<const Token> added = {});
};

}  // namespace nybble
