#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "core/error.h"
#include "server/messages.h"

namespace nybble::server {

const Tokenizer& ServedModel::required_tokenizer() const {
  if (tokenizer == nullptr) {
    fail(
        "the model has no tokenizer; name one with --tokenizer, or send token ids to "
        "/v1/completions");
  }
  return *tokenizer;
}

void check_chat_options(const ChatOptions& chat) {
  if (!chat.default_template_kwargs.empty()) {
    parse_json_object(chat.default_template_kwargs, "--default-chat-template-kwargs");
  }
}

ServedModel served_model(const Engine& engine, std::string root, std::vector<std::string> names,
                         const ChatOptions& chat) {
  if (names.empty()) names.push_back(root);
  ServedModel model{.names = std::move(names),
                    .root = std::move(root),
                    .tokenizer = engine.tokenizer(),
                    .chat_template = engine.chat_template(),
                    .default_template_kwargs = chat.default_template_kwargs,
                    .defaults = engine.info().generation_defaults,
                    .vocab = engine.info().config.vocab,
                    .max_model_len = engine.info().max_model_len};
  if (model.chat_template != nullptr) model.part_separator = part_separator(*model.chat_template);
  return model;
}

}  // namespace nybble::server
