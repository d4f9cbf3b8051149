// A chat completion's messages, in the one form that is then fitted to the template.
#pragma once

#include <string>
#include <string_view>

#include "server/content.h"
#include "server/json.h"

namespace nybble::server {

// The roles are system, user, assistant and tool. Content is a string, leading system messages are
// one, and the arguments of past calls are objects. `separator` goes between text parts.
Json read_history(const Field& messages, const ContentReader& reader, std::string_view separator);

// Puts each result right after the turn that holds its call, in the order of the calls. Templates
// print no ids, so a model can pair them only by position.
Json pair_results(Json messages);

// A call's arguments as an object. What a model left unfinished or malformed is kept under one key.
Json arguments_object(const std::string& arguments);

// A past call as text, in the form in which a model with no format of its own is made to write one.
std::string call_text(const Json& call);

bool has_role(const Json& message, std::string_view role);
std::string& content_of(Json& message);

}  // namespace nybble::server
