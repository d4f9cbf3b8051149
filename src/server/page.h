// What the page at / asks of the server, besides the APIs.
#pragma once

#include <string_view>

#include "base/json.h"
#include "engine/engine.h"
#include "server/http/server.h"

namespace nybble::server {

// Throws a 404 unless the page has a file of that name.
HttpResponse page_response(std::string_view name);

// The sizes that the engine settled on when it started.
Json describe_plan(const EngineInfo& info, bool prefix_caching);

}  // namespace nybble::server
