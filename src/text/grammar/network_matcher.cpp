#include "text/grammar/network_matcher.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"

namespace nybble::grammar {
namespace {

using State = Parser::State;

// What a matcher has learned is dropped when it has grown by this much.
constexpr size_t kMaxLearnedBytes = size_t{2} << 20;

class NetworkMatcher : public GrammarMatcher {
 public:
  NetworkMatcher(std::shared_ptr<const Network> network, const Tokens& tokens,
                 std::vector<Token> tags)
      : network_(std::move(network)), tokens_(tokens), tags_(std::move(tags)), parser_(*network_) {
    states_.push_back(parser_.start());
  }

  void fill_mask(std::span<uint32_t> mask) override {
    if (parser_.bytes() + masks_.size() * mask.size_bytes() > kept_bytes_ + kMaxLearnedBytes) {
      parser_ = parser_.compacted(states_);
      kept_bytes_ = parser_.bytes();
      masks_.clear();
    }
    const State state = states_.back();
    tokens_.vocabulary.fill_mask(parser_, state, masks_, mask);
    const auto set = [&](Token token, bool allowed) {
      const uint32_t bit = 1U << token % 32;
      mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
    };
    for (const Token tag : tags_) set(tag, look_ahead(tag) != Parser::kDead);
    for (const Token end : tokens_.end_tokens) set(end, parser_.accepts(state));
    if (network_->has_distinct_texts() && std::ranges::count(mask, 0U) == std::ssize(mask)) {
      fail(
          "no token is left; the values under a uniqueItems have run out, or the answer nests over "
          "{} deep",
          kMaxDepth);
    }
  }

  bool accept(Token token) override {
    const size_t size = output_.size();
    State state = states_.back();
    if (std::ranges::count(tokens_.end_tokens, token) > 0) {
      if (!parser_.accepts(state)) return false;
      state = Parser::kDead;
    } else {
      const State expected = look_ahead(token);
      if (expected == Parser::kDead) return false;
      for (const char byte : tokens_.tokenizer.bytes_of(token)) {
        state = parser_.read(state, output_ += byte);
      }
      // One token ended a distinct text and began its repeat. The check of the answer reports that.
      if (state == Parser::kDead) state = expected;
    }
    if (states_.size() > kMaxRollBack) {
      states_.erase(states_.begin());
      sizes_.erase(sizes_.begin());
    }
    states_.push_back(state);
    sizes_.push_back(size);
    return true;
  }

  void roll_back(int tokens) override {
    for (; tokens > 0; --tokens) {
      output_.resize(sizes_.at(sizes_.size() - 1));
      sizes_.pop_back();
      states_.pop_back();
    }
  }

 private:
  State look_ahead(Token token) {
    const std::string_view bytes = tokens_.tokenizer.bytes_of(token);
    const bool hidden =
        tokens_.tokenizer.is_special(token) && std::ranges::count(tags_, token) == 0;
    State state = bytes.empty() || hidden ? Parser::kDead : states_.back();
    for (const char byte : bytes) state = parser_.next(state, byte);
    return state;
  }

  std::shared_ptr<const Network> network_;
  const Tokens& tokens_;
  std::vector<Token> tags_;
  Parser parser_;
  size_t kept_bytes_ = 0;
  Vocabulary::Masks masks_;
  std::string output_;
  std::vector<State> states_;  // before each of the last tokens, and now
  std::vector<size_t> sizes_;  // of the output, before each of them
};

}  // namespace

std::unique_ptr<GrammarMatcher> match_network(std::shared_ptr<const Network> network,
                                              const Tokens& tokens, std::vector<Token> tags) {
  return std::make_unique<NetworkMatcher>(std::move(network), tokens, std::move(tags));
}

}  // namespace nybble::grammar
