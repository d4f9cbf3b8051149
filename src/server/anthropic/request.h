#pragma once

#include "frontend/processor.h"

namespace nybble::server {

// A request to /v1/messages, but for its max_tokens.
ChatRequest read_anthropic_request(const Json& body, const Processor& processor);

}  // namespace nybble::server
