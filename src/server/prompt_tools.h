// A chat completion's tools, as the prompt shows them.
#pragma once

#include <string>

#include "server/json.h"

namespace nybble::server {

// Checks a tool, and rebuilds it as vLLM does: known keys only, in a fixed order.
Json tool_definition(const Field& tool);

// A deferred tool stays out of the head of the prompt, so that loading it keeps the cached prefix.
bool is_deferred(const Field& tool);

// The definitions at the head of the prompt, or null if the request has no tools.
Json listed_tools(const Field& body);

// In a list of tools, or in null. Returns null if there is none of that name.
const Json* find_tool(const Json& tools, const std::string& name);

// For the APIs whose histories change the tools. A new definition of a known name takes its place,
// and is deferred only if that was.
void add_tool(Json& tools, Json tool, bool deferred);
void remove_tool(Json& tools, const std::string& name);
void stop_deferring(Json& tools);

}  // namespace nybble::server
