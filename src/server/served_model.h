#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"

namespace nybble::server {

// What reading a request and writing its reply need to know, so that neither needs an engine.
struct ServedModel {
  std::vector<std::string> names;  // accepted as `model`; replies carry the first
  std::string root;                // the folder or Hub id
  const Tokenizer* tokenizer = nullptr;
  const ChatTemplate* chat_template = nullptr;
  std::string part_separator = "\n";  // between the text parts of a message
  GenerationDefaults defaults;
  int vocab = 0;
  int max_model_len = 0;

  // Throws when there is none.
  const Tokenizer& required_tokenizer() const;
};

// With no `names`, the model goes by `root`.
ServedModel served_model(const Engine& engine, std::string root, std::vector<std::string> names);

}  // namespace nybble::server
