// A request to /v1/responses, translated to a chat completion.
#pragma once

#include "server/json.h"
#include "server/responses_tools.h"
#include "server/served_model.h"

namespace nybble::server {

// Fills `tools`.
Json response_as_chat(const Field& body, const ServedModel& model, ResponseTools& tools);

}  // namespace nybble::server
