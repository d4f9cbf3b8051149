// Constraints on a model's output, enforced a token at a time by xgrammar.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/numbers.h"
#include "text/tokenizer.h"

namespace nybble {

inline constexpr size_t kMaxGrammarBytes = size_t{1} << 20;

struct GrammarSpec {
  enum class Kind : uint8_t {
    json_schema,
    regex,
    ebnf,            // GBNF, with a rule named root
    structural_tag,  // xgrammar's JSON for text with constrained parts
  };
  Kind kind = Kind::json_schema;
  std::string source;

  bool operator==(const GrammarSpec&) const = default;
};

class Grammar;

// Safe to share between threads.
class GrammarCompiler {
 public:
  // `tokenizer` must outlive this. Nothing is built until the first grammar is.
  GrammarCompiler(const Tokenizer& tokenizer, int vocab, std::vector<Token> end_tokens);
  ~GrammarCompiler();

  // May take seconds; recent results are kept. Throws an Error that says what is wrong with `spec`.
  std::shared_ptr<const Grammar> compile(const GrammarSpec& spec) const;
  // A kept result, or null. Never waits for a compiler.
  std::shared_ptr<const Grammar> find(const GrammarSpec& spec) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// One output's place in a grammar.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(const Grammar& grammar);
  ~GrammarMatcher();

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the others.
  void fill_mask(std::span<uint32_t> mask);
  // False, with no change, if the grammar does not allow `token` here.
  bool accept(Token token);
  // Takes back that many accepted tokens.
  void roll_back(int tokens);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace nybble
