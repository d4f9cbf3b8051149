// A network, enforced a token at a time.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "text/grammar.h"
#include "text/grammar/network.h"
#include "text/grammar/vocabulary.h"

namespace nybble::grammar {

// What a compiler's networks share. It outlives their matchers.
struct Tokens {
  const Tokenizer& tokenizer;
  int vocab;
  std::vector<Token> end_tokens;
  Vocabulary vocabulary;
};

// `tags` are special tokens that count as their text. No other special token is allowed.
std::unique_ptr<GrammarMatcher> match_network(std::shared_ptr<const Network> network,
                                              const Tokens& tokens, std::vector<Token> tags);

}  // namespace nybble::grammar
