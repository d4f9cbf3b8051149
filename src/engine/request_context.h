#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "text/tokenizer.h"

namespace nybble {

// What all requests share.
struct RequestContext {
  const Tokenizer* tokenizer = nullptr;  // may be null
  std::vector<Token> end_tokens;
  int vocab = 0;
  int max_model_len = 0;
  uint64_t seed = 0;                    // for requests that have none
  std::map<Token, int> newline_tokens;  // those of one or two newlines, and how many
  int image_token_side = 0;             // in pixels
  bool has_mrope = false;
  bool whole_images = false;  // an image's tokens see one another
};

}  // namespace nybble
