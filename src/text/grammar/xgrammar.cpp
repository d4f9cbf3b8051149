// Regular expressions and GBNF grammars, enforced by xgrammar.
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <string>
#include <thread>

#include "text/grammar/matchers.h"

namespace {

constexpr size_t kLongestMessage = 400;

// While a grammar compiles, the last thing that the library said it would ignore.
thread_local std::string last_warning;

}  // namespace

// The library's hooks for its errors and its warnings.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& text) {
  throw nybble::Error(text.substr(0, kLongestMessage));
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& text) {
  last_warning = text.substr(0, kLongestMessage);
}

}  // namespace xgrammar

namespace nybble::grammar {
namespace {

constexpr unsigned kMaxThreads = 8;

class XGrammarMatcher : public GrammarMatcher {
 public:
  explicit XGrammarMatcher(const xgrammar::CompiledGrammar& compiled) : matcher_(compiled) {}

  void fill_mask(std::span<uint32_t> mask) override {
    auto words = static_cast<int64_t>(mask.size());
    DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
    matcher_.FillNextTokenBitmask(&tensor);
  }
  bool accept(Token token) override { return matcher_.AcceptToken(token); }
  void roll_back(int tokens) override { matcher_.Rollback(tokens); }

 private:
  xgrammar::GrammarMatcher matcher_;
};

}  // namespace

// Special tokens have no text there, so that no grammar allows them.
XGrammar::XGrammar(const Tokenizer& tokenizer, int vocab, const std::vector<Token>& end_tokens) {
  std::vector<std::string> texts(vocab);
  for (Token token = 0; token < vocab; ++token) {
    if (!tokenizer.is_special(token)) texts[token] = tokenizer.bytes_of(token);
  }
  vocabulary_ =
      std::make_shared<xgrammar::TokenizerInfo>(texts, xgrammar::VocabType::RAW, vocab, end_tokens);
}

// The library's own caches outgrow the size that they are given, so each compile has a new
// compiler.
MatcherMaker XGrammar::compile(const GrammarSpec& spec, std::string& warning) const {
  const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMaxThreads);
  xgrammar::GrammarCompiler compiler(*vocabulary_, static_cast<int>(threads));
  last_warning.clear();
  const xgrammar::CompiledGrammar compiled = spec.kind == GrammarSpec::Kind::regex
                                                 ? compiler.CompileRegex(spec.source)
                                                 : compiler.CompileGrammar(spec.source);
  warning = last_warning;
  return [compiled] { return std::make_unique<XGrammarMatcher>(compiled); };
}

}  // namespace nybble::grammar
