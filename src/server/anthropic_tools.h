// The tools of a request to /v1/messages.
#pragma once

#include "server/content.h"
#include "server/json.h"

namespace nybble::server {

// In a chat completion's form, as they stand after the history's additions and removals. Null if
// there are none. Those that Anthropic's servers run are left out.
Json read_anthropic_tools(const Field& body, Omissions& omissions);

// Sets tool_choice and parallel_tool_calls.
void add_anthropic_tool_choice(Json& chat, const Field& choice);

}  // namespace nybble::server
