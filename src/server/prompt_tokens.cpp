#include "server/prompt_tokens.h"

#include <algorithm>
#include <cstdint>

namespace nybble::server {
namespace {

// Up to this many tokens the count in the error is exact, as agents compact by it.
size_t counting_limit(const Field& body, const ServedModel& model) {
  constexpr size_t kMin = size_t{1} << 16;
  if (body["truncate_prompt_tokens"].present()) return SIZE_MAX;
  return std::max(kMin, 2 * static_cast<size_t>(model.max_model_len));
}

template <class Encode>
std::vector<Token> within_limit(const Field& body, const ServedModel& model, const Encode& encode) {
  try {
    return encode(model.required_tokenizer(), counting_limit(body, model));
  } catch (const TooManyTokens& error) {
    throw ContextOverflow(error.at_least(), model.max_model_len);
  }
}

}  // namespace

// Clients look for the phrases of the engine's message.
ContextOverflow::ContextOverflow(size_t at_least, int max_model_len)
    : ApiError(400, format_text("This model's maximum context length is {} tokens, and the prompt "
                                "contains at least {} input tokens. Shorten the prompt.",
                                max_model_len, at_least)),
      at_least_(at_least) {}

std::vector<Token> encode_prompt(std::string_view text, const Field& body,
                                 const ServedModel& model) {
  return within_limit(body, model, [&](const Tokenizer& tokenizer, size_t limit) {
    return tokenizer.encode(text, body["add_special_tokens"].boolean(true), limit);
  });
}

std::vector<Token> encode_chat_prompt(const MarkedText& chat, const Field& body,
                                      const ServedModel& model) {
  return within_limit(body, model, [&](const Tokenizer& tokenizer, size_t limit) {
    return tokenizer.encode_chat(chat, body["add_special_tokens"].boolean(false), limit);
  });
}

}  // namespace nybble::server
