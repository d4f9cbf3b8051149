#pragma once

#include "frontend/processor.h"
#include "server/openai/responses_tools.h"

namespace nybble::server {

// A request to /v1/responses. Fills `tools`.
ChatRequest read_responses_request(const Json& body, const Processor& processor,
                                   ResponseTools& tools);

}  // namespace nybble::server
