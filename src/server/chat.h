// The request behind every chat API, read from the fields of a chat completion.
#pragma once

#include "engine/request.h"
#include "server/answer.h"
#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

struct Chat {
  Request request;  // without max_tokens, and not yet validated
  AnswerFormat answer;
};

Chat read_chat(const Field& body, const ServedModel& model);

}  // namespace nybble::server
