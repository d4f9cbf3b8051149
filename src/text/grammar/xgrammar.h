// Regular expressions and GBNF grammars, enforced by xgrammar.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "text/grammar.h"

namespace xgrammar {
class TokenizerInfo;
}

namespace nybble::grammar {

using MatcherMaker = std::function<std::unique_ptr<GrammarMatcher>()>;

class XGrammar {
 public:
  XGrammar(const Tokenizer& tokenizer, int vocab, const std::vector<Token>& end_tokens);

  // Recurses as deep as `spec` nests, and cannot be interrupted. `warning` says what it ignored.
  MatcherMaker compile(const GrammarSpec& spec, std::string& warning) const;

 private:
  std::shared_ptr<const xgrammar::TokenizerInfo> vocabulary_;
};

}  // namespace nybble::grammar
