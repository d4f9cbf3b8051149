#include "server/served_model.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "server/template_variables.h"
#include "text/reply/reply_parser.h"

namespace nybble::server {
namespace {

constexpr std::string_view kOff = "none";
constexpr std::string_view kReasoningParser = "qwen3";
// Its tags are the same, and many command lines for Qwen3 name it.
constexpr std::string_view kReasoningAlias = "deepseek_r1";

}  // namespace

const Tokenizer& ServedModel::required_tokenizer() const {
  if (tokenizer == nullptr) {
    fail(
        "the model has no tokenizer; name one with --tokenizer, or send token ids to "
        "/v1/completions");
  }
  return *tokenizer;
}

void check_chat_options(const ChatOptions& chat) {
  const std::string& reasoning = chat.reasoning_parser;
  if (!reasoning.empty() && reasoning != kOff && reasoning != kReasoningParser &&
      reasoning != kReasoningAlias) {
    fail("--reasoning-parser must be {} or {}, not {}", kReasoningParser, kOff,
         json_string(reasoning));
  }
  const std::string& calls = chat.tool_call_parser;
  if (!calls.empty() && calls != kOff && call_format_named(calls) == nullptr) {
    std::string known;
    for (const CallFormat& format : call_formats()) {
      for (const std::string_view name : {format.name, format.alias}) {
        if (!name.empty()) known += format_text("{}, ", name);
      }
    }
    fail("--tool-call-parser must be {}or {}, not {}", known, kOff, json_string(calls));
  }
  read_default_variables(chat.default_template_kwargs);
  read_effort_map(chat.reasoning_effort_map);
  const std::string& effort = chat.disabled_thinking_effort;
  if (effort != "auto" && (!is_effort(effort) || effort == "minimal")) {
    fail(
        "--anthropic-disabled-thinking-effort must be auto, none, low, medium, high, xhigh or max, "
        "not {}",
        json_string(effort));
  }
}

void configure_chat(ServedModel& model, const ChatOptions& chat) {
  check_chat_options(chat);
  if (model.chat_template == nullptr) return;
  const std::string& source = model.chat_template->source();
  model.part_separator = part_separator(*model.chat_template);
  model.traits =
      probe_template(*model.chat_template, read_default_variables(chat.default_template_kwargs));
  model.parses_reasoning = chat.reasoning_parser.empty()
                               ? source.find(kThinkClose) != std::string::npos
                               : chat.reasoning_parser != kOff;
  model.call_format = chat.tool_call_parser.empty() ? call_format_of(source)
                                                    : call_format_named(chat.tool_call_parser);
  model.tool_strictness = chat.tool_strictness;
  model.default_template_kwargs = chat.default_template_kwargs;
  model.reasoning_effort_map = read_effort_map(chat.reasoning_effort_map);
  model.disabled_thinking_effort = chat.disabled_thinking_effort != "auto"
                                       ? chat.disabled_thinking_effort
                                   : model.traits.can_stop_thinking ? "none"
                                                                    : "low";
}

ServedModel served_model(const TextModel& text, std::string root, std::vector<std::string> names,
                         const ChatOptions& chat) {
  if (names.empty()) names.push_back(root);
  ServedModel model{.names = std::move(names),
                    .root = std::move(root),
                    .tokenizer = text.tokenizer.get(),
                    .chat_template = text.chat_template.get(),
                    .grammars = text.grammars.get(),
                    .defaults = text.defaults,
                    .vocab = text.vocab,
                    .max_model_len = text.max_model_len};
  configure_chat(model, chat);
  log_info("parsers: {} for reasoning, {} for tool calls",
           model.parses_reasoning ? kReasoningParser : kOff,
           model.call_format != nullptr ? model.call_format->name : kOff);
  return model;
}

}  // namespace nybble::server
