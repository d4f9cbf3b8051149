// From a chat request to the text of its prompt.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

// What goes between a message's text parts: nothing if the template itself joins them so, else a
// newline.
std::string part_separator(const ChatTemplate& chat_template);

// Messages in the form that templates expect: content is a string, developer is system, leading
// system messages are one, and the arguments of past tool calls are objects.
Json prepare_messages(const Field& messages, std::string_view separator);

// Reads messages, tools, chat_template_kwargs and the other fields that shape the prompt.
std::string render_chat(const Field& body, const ServedModel& model);
std::vector<Token> tokenize_chat(const Field& body, const ServedModel& model);

}  // namespace nybble::server
