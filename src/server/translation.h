// Parts of a chat completion's request, for the APIs that are translated to one.
#pragma once

#include <string>

#include "server/json.h"

namespace nybble::server {

// The fields of `body` that mean the same in a chat completion.
Json shared_chat_fields(const Field& body);

// From a tool that has its name, description and strict at the top.
Json function_tool(const Field& tool, const Field& parameters);
// From a format that has its schema at the top.
Json response_format(const Field& format);

Json tool_call(const std::string& id, const std::string& name, Json arguments);
Json tool_result(const std::string& id, const std::string& text);

// Adds a blank line between texts.
void add_paragraph(std::string& text, const std::string& paragraph);

}  // namespace nybble::server
