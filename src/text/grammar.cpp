#include "text/grammar.h"

#include <xgrammar/xgrammar.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "core/log.h"

// The library's hooks for its errors and its warnings, both of which may quote a request.
namespace xgrammar {

constexpr size_t kLongestMessage = 400;

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& text) {
  throw nybble::Error(text.substr(0, kLongestMessage));
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& text) {
  nybble::log_warning("grammar: {}", text.substr(0, kLongestMessage));
}

}  // namespace xgrammar

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;

// In a row, between the parts of a JSON value: a model that finds nothing better to say would
// otherwise write blanks until max_tokens.
constexpr int kMostWhitespace = 16;
constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr unsigned kMostThreads = 8;

// A structural tag's formats nest, and each JSON schema among them has a bound of its own.
std::string with_bounded_whitespace(const std::string& structural_tag) {
  const auto bound = [](int depth, Json::parse_event_t event, Json& value) {
    if (depth > kMaxGrammarDepth) fail("it is nested over {} deep", kMaxGrammarDepth);
    if (event != Json::parse_event_t::object_end || !value.contains("json_schema")) return true;
    const auto type = value.find("type");
    if (type != value.end() && (*type == "json_schema" || *type == "qwen_xml_parameter")) {
      value.emplace("max_whitespace_cnt", kMostWhitespace);
    }
    return true;
  };
  return Json::parse(structural_tag, bound).dump();
}

xgrammar::CompiledGrammar compile_with(xgrammar::GrammarCompiler& compiler,
                                       const GrammarSpec& spec) {
  switch (spec.kind) {
    case GrammarSpec::Kind::json_schema:
      return compiler.CompileJSONSchema(spec.source, true, {}, {}, true, kMostWhitespace);
    case GrammarSpec::Kind::regex:
      return compiler.CompileRegex(spec.source);
    case GrammarSpec::Kind::ebnf:
      return compiler.CompileGrammar(spec.source);
    case GrammarSpec::Kind::structural_tag:
      return compiler.CompileStructuralTag(with_bounded_whitespace(spec.source));
  }
  throw std::logic_error("a grammar of no kind");
}

// Special tokens have no text there, so that no grammar allows them.
xgrammar::TokenizerInfo describe(const Tokenizer& tokenizer, int vocab,
                                 const std::vector<Token>& end_tokens) {
  std::vector<std::string> texts(vocab);
  for (Token token = 0; token < vocab; ++token) {
    if (!tokenizer.is_special(token)) texts[token] = tokenizer.bytes_of(token);
  }
  return {texts, xgrammar::VocabType::RAW, vocab, end_tokens};
}

}  // namespace

class Grammar {
 public:
  xgrammar::CompiledGrammar compiled;
};

struct GrammarCompiler::Parts {
  const Tokenizer& tokenizer;
  int vocab;
  std::vector<Token> end_tokens;
  std::once_flag built;
  std::optional<xgrammar::GrammarCompiler> compiler;
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab,
                                 std::vector<Token> end_tokens)
    : parts_(new Parts{tokenizer, vocab, std::move(end_tokens)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec) const {
  Parts& parts = *parts_;
  if (parts.end_tokens.empty()) fail("the model has no end token, so no grammar could end");
  if (spec.source.size() > kMaxGrammarBytes) {
    fail("it has {} bytes, and the limit is {}", spec.source.size(), kMaxGrammarBytes);
  }
  std::call_once(parts.built, [&] {
    const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMostThreads);
    parts.compiler.emplace(describe(parts.tokenizer, parts.vocab, parts.end_tokens), threads, true,
                           kCacheBytes);
  });
  try {
    return std::make_shared<Grammar>(Grammar{compile_with(*parts.compiler, spec)});
  } catch (const std::exception& error) {
    throw Error(error.what());
  }
}

struct GrammarMatcher::Parts {
  xgrammar::GrammarMatcher matcher;
};

GrammarMatcher::GrammarMatcher(const Grammar& grammar)
    : parts_(new Parts{xgrammar::GrammarMatcher(grammar.compiled)}) {}

GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<uint32_t> mask) {
  auto words = static_cast<int64_t>(mask.size());
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  parts_->matcher.FillNextTokenBitmask(&tensor);
}

bool GrammarMatcher::accept(Token token) { return parts_->matcher.AcceptToken(token); }

}  // namespace nybble
