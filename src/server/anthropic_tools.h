// The tools of a request to /v1/messages.
#pragma once

#include "server/content.h"
#include "server/json.h"
#include "server/prompt_tools.h"

namespace nybble::server {

// As they stand after the history's additions and removals. Those that Anthropic's servers run are
// left out.
ToolTable read_anthropic_tools(const Field& body, Omissions& omissions);

// Sets tool_choice and parallel_tool_calls.
void add_anthropic_tool_choice(Json& chat, const Field& choice);

}  // namespace nybble::server
