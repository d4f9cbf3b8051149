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

bool takes_late_system_messages(const ChatTemplate& chat_template);

// Refuses a part that is not text, such as an image.
std::string text_of_part(const Field& part);
// Of a string, or of a list of parts.
std::string text_of(const Field& content, std::string_view separator);

// A call's arguments as an object. What a model left unfinished or malformed is kept under one key.
Json arguments_object(const std::string& arguments);

// Messages in the form that templates expect: content is a string, developer is system, leading
// system messages are one, and the arguments of past tool calls are objects.
Json prepare_messages(const Field& messages, std::string_view separator);

// Reads messages, tools, chat_template_kwargs and the other fields that shape the prompt.
std::string render_chat(const Field& body, const ServedModel& model);
std::vector<Token> tokenize_chat(const Field& body, const ServedModel& model);

}  // namespace nybble::server
