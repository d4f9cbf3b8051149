// Parts of a chat completion's request, for the APIs that are translated to one.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "server/json.h"

namespace nybble::server {

// The fields of `body` but those in `own`, which the API spells in its own way. So what a chat
// completion honours or refuses, such as vLLM's sampling fields, is honoured or refused here too.
Json shared_chat_fields(const Field& body, std::initializer_list<std::string_view> own);

// Sets a variable of the template, unless the request's chat_template_kwargs does.
void set_template_variable(Json& chat, const char* name, Json value);

// From a tool that has its description and strict at the top.
Json function_tool(const std::string& name, const Field& tool, const Field& parameters);
// Adds a paragraph to the description of such a tool.
void add_to_description(Json& function_tool, const std::string& paragraph);
// From a format that has its schema at the top.
Json response_format(const Field& format);

Json text_message(std::string_view role, const std::string& text);
Json tool_call(const std::string& id, const std::string& name, Json arguments);
Json tool_result(const std::string& id, const std::string& text);

}  // namespace nybble::server
