// The request behind every chat API, read from the fields of a chat completion.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "engine/request.h"
#include "server/answer.h"
#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

struct Chat {
  Request request;  // without max_tokens, and not yet validated
  AnswerFormat answer;
  std::optional<std::string> prompt_text;  // if return_prompt_text asks for it
};

// With `room`, a longer prompt is cut to that many tokens, its oldest turns first.
Chat read_chat(const Field& body, const ServedModel& model, std::optional<size_t> room = {});

}  // namespace nybble::server
