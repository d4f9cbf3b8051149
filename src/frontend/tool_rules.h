// What a request's tools and tool_choice demand of its answer.
#pragma once

#include "frontend/processor.h"

namespace nybble {

struct ToolRules {
  ReplyFormat reply;                   // how its calls are found
  std::optional<GrammarSpec> grammar;  // of the whole answer, with or without calls
  std::string field;                   // that asks for that grammar
};

// `own_format` is the one in which the model writes calls, or null. `strictness` is the operator's.
ToolRules tool_rules(const Conversation& conversation, const OutputFormat& output,
                     const CallFormat* own_format, ToolStrictness strictness);

}  // namespace nybble
