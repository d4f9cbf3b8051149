// The routes that run no model: /tokenize, /detokenize, /tokenizer_info and /v1/models.
#include <nlohmann/json.hpp>

#include <algorithm>

#include "server/messages.h"
#include "server/routes.h"

namespace nybble::server {

std::string tokenize(const Field& body, const ServedModel& model) {
  if (body["prompt"].present() == body["messages"].present()) {
    body["prompt"].reject("or messages is required, and only one of them");
  }
  const std::vector<Token> tokens =
      body["messages"].present()
          ? tokenize_chat(body, model)
          : model.required_tokenizer().encode(body["prompt"].required_text(),
                                              body["add_special_tokens"].boolean(true));
  Json reply = {
      {"count", tokens.size()}, {"max_model_len", model.max_model_len}, {"tokens", tokens}};
  if (body["return_token_strs"].boolean(false)) {
    Json& spellings = reply["token_strs"] = Json::array();
    for (const Token token : tokens) spellings.push_back(model.tokenizer->spelling_of(token));
  }
  return json_text(reply);
}

std::string detokenize(const Field& body, const ServedModel& model) {
  const Tokenizer* tokenizer = model.tokenizer;
  const int ids = std::max(model.vocab, tokenizer != nullptr ? tokenizer->size() : 0);
  const std::vector<Token> tokens = body["tokens"].required().tokens(ids);
  return json_text({{"prompt", tokenizer != nullptr ? tokenizer->decode(tokens, false) : ""}});
}

std::string tokenizer_info(const Field& /*body*/, const ServedModel& model) {
  const Tokenizer& tokenizer = model.required_tokenizer();
  const ChatTemplate* chat_template = model.chat_template;
  SpecialTokens special =
      chat_template != nullptr ? chat_template->special_tokens() : SpecialTokens();
  if (special.eos.empty() && !model.defaults.end_tokens.empty()) {
    special.eos = tokenizer.bytes_of(model.defaults.end_tokens.front());
  }
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return json_text(
      {{"bos_token", or_null(special.bos)},
       {"eos_token", or_null(special.eos)},
       {"pad_token", or_null(special.pad)},
       {"unk_token", or_null(special.unk)},
       {"chat_template", or_null(chat_template != nullptr ? chat_template->source() : "")}});
}

std::string list_models(const ServedModel& model, int64_t created) {
  Json reply = {{"object", "list"}};
  for (const std::string& name : model.names) {
    reply["data"].push_back({{"id", name},
                             {"object", "model"},
                             {"created", created},
                             {"owned_by", "nybble"},
                             {"root", model.root},
                             {"max_model_len", model.max_model_len}});
  }
  return json_text(reply);
}

}  // namespace nybble::server
