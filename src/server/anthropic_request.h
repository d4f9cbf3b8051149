// A request to /v1/messages, translated to a chat completion.
#pragma once

#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

Json anthropic_as_chat(const Field& body, const ServedModel& model);

}  // namespace nybble::server
