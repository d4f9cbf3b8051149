// From a chat request to its prompt.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/history.h"
#include "server/json.h"
#include "server/served_model.h"
#include "text/marked_text.h"

namespace nybble::server {

// Reads messages, tools, chat_template_kwargs and the other fields that shape the prompt. With
// `room`, the oldest turns are dropped until the prompt has at most that many tokens, or until only
// the system message and the last exchange are left.
MarkedText render_prompt(const Field& body, const ServedModel& model,
                         std::optional<size_t> room = {});
// Only its text.
std::string render_chat(const Field& body, const ServedModel& model);
// Its tokens, however many.
std::vector<Token> tokenize_chat(const Field& body, const ServedModel& model);

// read_history and ContentReader::text, for a second look at messages whose prompt has been made.
Json prepare_messages(const Field& messages, std::string_view separator);
std::string text_of(const Field& content, std::string_view separator);

}  // namespace nybble::server
