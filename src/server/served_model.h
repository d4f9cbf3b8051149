#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/template_traits.h"
#include "server/text_model.h"
#include "text/reply/call_format.h"

namespace nybble::server {

// What is enforced of calls to tools that are not strict, when the model may choose to call.
enum class ToolStrictness : uint8_t { nothing, names, parameters };

// How chats are written into prompts and read out of replies.
struct ChatOptions {
  // A parser's name. Empty picks one from the chat template, and "none" turns parsing off.
  std::string reasoning_parser;
  std::string tool_call_parser;
  ToolStrictness tool_strictness = ToolStrictness::nothing;
  std::string default_template_kwargs;  // a JSON object, or empty
  std::string reasoning_effort_map;     // likewise, from a request's effort to the template's
  std::string disabled_thinking_effort = "auto";  // for Anthropic's thinking.type "disabled"
};

// Throws for an unknown parser or malformed variables. Needs no model.
void check_chat_options(const ChatOptions& chat);

// What reading a request and writing its reply need to know, so that neither needs an engine.
struct ServedModel {
  std::vector<std::string> names;  // accepted as `model`; replies carry the first
  std::string root;                // the folder or Hub id
  const Tokenizer* tokenizer = nullptr;
  const ChatTemplate* chat_template = nullptr;
  const GrammarCompiler* grammars = nullptr;
  bool compiles_grammars = true;      // or else reading a new one throws NewGrammar
  std::string part_separator = "\n";  // between the text parts of a message
  TemplateTraits traits;
  bool parses_reasoning = false;
  const CallFormat* call_format = nullptr;
  ToolStrictness tool_strictness = ToolStrictness::nothing;
  std::string default_template_kwargs;
  std::map<std::string, std::string> reasoning_effort_map;
  std::string disabled_thinking_effort = "none";
  GenerationDefaults defaults;
  int vocab = 0;
  int max_model_len = 0;

  // Throws when there is none.
  const Tokenizer& required_tokenizer() const;
};

// Sets what follows from `model.chat_template` and the options.
void configure_chat(ServedModel& model, const ChatOptions& chat);

// With no `names`, the model goes by `root`.
ServedModel served_model(const TextModel& text, std::string root, std::vector<std::string> names,
                         const ChatOptions& chat = {});

}  // namespace nybble::server
