// What a tokenizer.json asks for. Anything that Nybble cannot reproduce exactly is refused here.
#pragma once

#include <filesystem>
#include <vector>

#include "text/bpe/added_tokens.h"
#include "text/bpe/model.h"

namespace nybble::bpe {

// Cuts text into the words that merges stay inside. Each step cuts the pieces of the one before it.
using SplitStep = std::function<void(std::string_view text, const PieceSink& sink)>;

struct Spec {
  std::vector<AddedToken> added_tokens;  // in order, not yet numbered
  bool nfc = false;
  std::vector<SplitStep> pre_tokenizer;
  ModelSpec model;
  bool has_unknown_token = false;
  std::vector<Token> prefix;  // what the post-processor puts around the text
  std::vector<Token> suffix;
};

// `text` is a tokenizer.json. `config` is the tokenizer_config.json that may add tokens to it.
Spec parse_spec(std::string_view text, const std::filesystem::path& config);

}  // namespace nybble::bpe
