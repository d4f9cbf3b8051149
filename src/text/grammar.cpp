#include "text/grammar.h"

#include <xgrammar/xgrammar.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <future>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "core/log.h"
#include "text/isolated.h"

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

namespace nybble {
namespace {

using Json = nlohmann::ordered_json;

// In a row, between the parts of a JSON value: a model that finds nothing better to say would
// otherwise write blanks until max_tokens.
constexpr int kMostWhitespace = 16;
constexpr size_t kCacheBytes = size_t{256} << 20;
constexpr size_t kCachedGrammars = 256;
constexpr IsolationLimits kTrialLimits{std::chrono::seconds(20), size_t{4} << 30};
constexpr unsigned kMostThreads = 8;

// A structural tag's formats nest, and each JSON schema among them has a bound of its own.
std::string with_bounded_whitespace(const std::string& structural_tag) {
  const auto bound = [](int /*depth*/, Json::parse_event_t event, Json& value) {
    if (event != Json::parse_event_t::object_end || !value.contains("json_schema")) return true;
    const auto type = value.find("type");
    if (type != value.end() && (*type == "json_schema" || *type == "qwen_xml_parameter")) {
      value.emplace("max_whitespace_cnt", kMostWhitespace);
    }
    return true;
  };
  return Json::parse(structural_tag, bound).dump();
}

xgrammar::CompiledGrammar compile_with(xgrammar::GrammarCompiler compiler,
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

xgrammar::GrammarCompiler make_compiler(const xgrammar::TokenizerInfo& vocabulary) {
  const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 1U, kMostThreads);
  return {vocabulary, static_cast<int>(threads), true, kCacheBytes};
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
  size_t bytes = compiled.MemorySizeBytes();
};

struct GrammarCompiler::Parts {
  using Result = std::shared_future<std::shared_ptr<const Grammar>>;
  struct Recent {
    GrammarSpec spec;
    Result result;
    std::shared_ptr<const Grammar> compiled;  // null until `result` is known to be good
  };

  const Tokenizer& tokenizer;
  int vocab;
  std::vector<Token> end_tokens;
  std::once_flag described;
  std::optional<xgrammar::TokenizerInfo> vocabulary;
  std::optional<xgrammar::GrammarCompiler> compiler;
  std::mutex mutex;
  std::list<Recent> recent;  // the latest first

  // xgrammar recurses as deep as its input nests, and cannot be interrupted. So each grammar is
  // first tried in a process of its own. Compiling it again is quicker than carrying it back.
  std::shared_ptr<const Grammar> compile(const GrammarSpec& spec) {
    std::call_once(described, [&] {
      vocabulary = describe(tokenizer, vocab, end_tokens);
      compiler = make_compiler(*vocabulary);
    });
    const auto trial = [&] {
      const size_t bytes = compile_with(make_compiler(*vocabulary), spec).MemorySizeBytes();
      if (bytes > kCacheBytes)
        fail("it compiles to over {} MiB; make it simpler", kCacheBytes >> 20);
    };
    run_isolated(trial, kTrialLimits);
    last_warning.clear();
    auto grammar = std::make_shared<Grammar>(Grammar{compile_with(*compiler, spec)});
    if (!last_warning.empty()) log_warning("in a grammar: {}", last_warning);
    return grammar;
  }

  // False if there is no such entry. The caller holds the mutex.
  bool move_to_front(const GrammarSpec& spec) {
    const auto found = std::ranges::find(recent, spec, &Recent::spec);
    if (found == recent.end()) return false;
    recent.splice(recent.begin(), recent, found);
    return true;
  }

  // Requests that arrive while a grammar compiles wait for the same result.
  Result find_or_add(const GrammarSpec& spec) {
    const std::lock_guard lock(mutex);
    if (!move_to_front(spec)) {
      recent.push_front({spec, std::async(std::launch::deferred, &Parts::compile, this, spec)});
    }
    return recent.front().result;
  }

  std::shared_ptr<const Grammar> find_compiled(const GrammarSpec& spec) {
    const std::lock_guard lock(mutex);
    return move_to_front(spec) ? recent.front().compiled : nullptr;
  }

  // A failure, which is null, may have been for want of time and is not kept.
  void settle(const GrammarSpec& spec, const std::shared_ptr<const Grammar>& compiled) {
    const std::lock_guard lock(mutex);
    size_t total = 0;
    std::erase_if(recent, [&, count = size_t{0}](Recent& each) mutable {
      if (each.spec == spec && (each.compiled = compiled) == nullptr) return true;
      if (each.compiled) total += each.spec.source.size() + each.compiled->bytes;
      return total > kCacheBytes || ++count > kCachedGrammars;
    });
  }
};

GrammarCompiler::GrammarCompiler(const Tokenizer& tokenizer, int vocab,
                                 std::vector<Token> end_tokens)
    : parts_(new Parts{tokenizer, vocab, std::move(end_tokens)}) {}

GrammarCompiler::~GrammarCompiler() = default;

std::shared_ptr<const Grammar> GrammarCompiler::compile(const GrammarSpec& spec) const {
  if (parts_->end_tokens.empty()) fail("the model has no end token, so no grammar could end");
  if (spec.source.size() > kMaxGrammarBytes) {
    fail("it has {} bytes, and the limit is {}", spec.source.size(), kMaxGrammarBytes);
  }
  try {
    std::shared_ptr<const Grammar> grammar = parts_->find_or_add(spec).get();
    parts_->settle(spec, grammar);
    return grammar;
  } catch (...) {
    parts_->settle(spec, nullptr);
    throw;
  }
}

std::shared_ptr<const Grammar> GrammarCompiler::find(const GrammarSpec& spec) const {
  return parts_->find_compiled(spec);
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

void GrammarMatcher::roll_back(int tokens) { parts_->matcher.Rollback(tokens); }

}  // namespace nybble
