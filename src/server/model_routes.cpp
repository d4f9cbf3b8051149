// The routes that run no model: those that count or show tokens, and /v1/models.
#include <algorithm>

#include "frontend/fields.h"
#include "server/routes.h"

namespace nybble::server {

Json tokenize(const Json& body, const ServedModel& served) {
  const Processor& processor = served.processor;
  const bool chat = body["messages"].present();
  if (body["prompt"].present() == chat) {
    body["prompt"].reject("or messages is required, and only one of them");
  }
  const Tokenizer& tokenizer = processor.model().required_tokenizer();
  const bool add_special_tokens = body["add_special_tokens"].boolean_or(!chat);
  const std::vector<Token> tokens =
      chat ? processor.tokenize(read_conversation(body, processor), add_special_tokens)
           : tokenizer.encode(body["prompt"].text(), add_special_tokens, kMaxCountedTokens);
  Json reply = {{"count", tokens.size()},
                {"max_model_len", processor.model().max_model_len},
                {"tokens", tokens}};
  if (body["return_token_strs"].boolean_or(false)) {
    Json spellings = Json::array();
    for (const Token token : tokens) spellings.push(tokenizer.spelling_of(token));
    reply.add("token_strs", std::move(spellings));
  }
  return reply;
}

Json count_prompt_tokens(const ChatRequest& chat, const Processor& processor) {
  const Tokenizer& tokenizer = processor.model().required_tokenizer();
  const std::vector<Token> tokens = processor.tokenize(
      chat.conversation, chat.settings.add_special_tokens.value_or(false), chat.max_prompt_tokens);
  Json reply = {{"input_tokens", tokens.size()}};
  if (chat.return_prompt_text) reply.add("prompt_text", tokenizer.decode(tokens, false));
  return reply;
}

Json detokenize(const Json& body, const ServedModel& served) {
  const TextModel& model = served.processor.model();
  const int ids = std::max(model.vocab, model.tokenizer ? model.tokenizer->size() : 0);
  const std::vector<Token> tokens = body["tokens"].required().token_ids(ids);
  return {{"prompt", model.tokenizer ? model.tokenizer->decode(tokens, false) : ""}};
}

Json tokenizer_info(const Json& /*body*/, const ServedModel& served) {
  const TextModel& model = served.processor.model();
  const Tokenizer& tokenizer = model.required_tokenizer();
  const auto& chat_template = model.chat_template;
  SpecialTokens special = chat_template ? chat_template->special_tokens() : SpecialTokens();
  if (special.eos.empty() && !model.defaults.end_tokens.empty()) {
    special.eos = tokenizer.bytes_of(model.defaults.end_tokens.front());
  }
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return {{"bos_token", or_null(special.bos)},
          {"eos_token", or_null(special.eos)},
          {"pad_token", or_null(special.pad)},
          {"unk_token", or_null(special.unk)},
          {"chat_template", or_null(chat_template ? chat_template->source() : "")}};
}

void check_model_name(const std::string& name, const ServedModel& served) {
  if (std::ranges::count(served.names, name) > 0) return;
  throw ApiError(404,
                 format_text("the model {} does not exist; this server has {}",
                             json_string(abridged(name)), json_string(served.names.front())),
                 "model");
}

Json describe_model(const std::string& name, const ServedModel& served) {
  check_model_name(name, served);
  return {{"id", name},
          {"object", "model"},
          {"created", served.created},
          {"owned_by", "nybble"},
          {"root", served.root},
          {"max_model_len", served.processor.model().max_model_len}};
}

Json list_models(const Json& /*body*/, const ServedModel& served) {
  Json models;
  for (const std::string& name : served.names) models.push(describe_model(name, served));
  return {{"object", "list"}, {"data", std::move(models)}};
}

}  // namespace nybble::server
