#include "text/bpe/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"
#include "text/utf8.h"

namespace nybble::bpe {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_word_character(last_char(before).code)) ||
         (!after.empty() && is_word_character(first_char(after).code));
}

}  // namespace

void AddedTokenFinder::add(const AddedToken& token) {
  begins_token_[static_cast<uint8_t>(token.content[0])] = true;
  int node = 0;
  for (const char byte : token.content) {
    const auto [child, is_new] = trie_[node].children.try_emplace(byte, trie_.size());
    node = child->second;
    if (is_new) trie_.emplace_back();
  }
  if (trie_[node].token < 0) trie_[node].token = static_cast<int>(tokens_.size());
  tokens_.push_back(token);
}

const AddedToken* AddedTokenFinder::longest_at_front(std::string_view text,
                                                     const ControlFilter& allowed) const {
  const AddedToken* longest = nullptr;
  const Node* node = trie_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (node->token < 0) continue;
    const AddedToken& token = tokens_[node->token];
    if (!token.control || allowed(text.substr(0, token.content.size()))) longest = &token;
  }
  return longest;
}

void AddedTokenFinder::split(std::string_view text, std::vector<Token>& tokens,
                             const ControlFilter& allowed, const PieceSink& between) const {
  size_t done = 0;  // Past `at` when the last token swallowed the white space after it.
  for (size_t at = 0; at < text.size() && !tokens_.empty();) {
    const bool may_begin = begins_token_[static_cast<uint8_t>(text[at])];
    const AddedToken* token = may_begin ? longest_at_front(text.substr(at), allowed) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    const size_t start = at;
    at += token->content.size();
    if (token->single_word && touches_word(text.substr(0, start), text.substr(at))) continue;

    const std::string_view before = text.substr(done, start - std::min(start, done));
    const std::string_view kept = token->lstrip ? strip_end(before, is_white_space) : before;
    if (!kept.empty()) between(kept);
    tokens.push_back(token->id);
    done = token->rstrip
               ? text.size() - strip_start(text.substr(std::max(at, done)), is_white_space).size()
               : at;
  }
  if (done < text.size()) between(text.substr(done));
}

}  // namespace nybble::bpe
