#include "cli/request_flags.h"

#include "base/error.h"
#include "cli/flag_values.h"

namespace nybble::cli {
namespace {

server::ToolStrictness parse_strictness(const std::string& level) {
  if (level == "auto") return server::ToolStrictness::nothing;
  if (level == "function") return server::ToolStrictness::names;
  if (level == "parameter") return server::ToolStrictness::parameters;
  fail("must be auto, function or parameter, not '{}'", level);
}

}  // namespace

std::vector<Flag> request_flags(server::ChatOptions& chat, GenerationFlags& generation,
                                server::AdmissionOptions& admission) {
  using Value = const std::string&;
  return {
      text_flag("--reasoning-parser", "NAME", "Or none (default: from the chat template)",
                chat.reasoning_parser),
      text_flag("--tool-call-parser", "NAME", "Or none (default: from the chat template)",
                chat.tool_call_parser),
      hidden({"--tool-strict-level", "LEVEL", "",
              [&](Value value) { chat.tool_strictness = parse_strictness(value); }}),
      {"--default-chat-template-kwargs", "JSON", R"(Such as {"enable_thinking": false})",
       [&](Value value) { chat.default_template_kwargs = value; }, Flag::Takes::object},
      {"--reasoning-effort-map", "JSON", R"(Renames a request's effort: {"high": "xhigh"})",
       [&](Value value) { chat.reasoning_effort_map = value; }, Flag::Takes::object},
      text_flag("--anthropic-disabled-thinking-effort", "NAME",
                "The effort when Messages disables thinking (default auto)",
                chat.disabled_thinking_effort),
      generation.source_flag(),
      generation.override_flag(),
      {"--max-logprobs", "N", "The most that a request may ask for (default 20)",
       [&](Value value) { admission.max_logprobs = parse_integer(value, 0, kMaxTopLogprobs); }},
  };
}

}  // namespace nybble::cli
