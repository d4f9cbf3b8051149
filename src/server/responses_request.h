// A request to /v1/responses, translated to a chat completion.
#pragma once

#include <map>
#include <string>

#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

// The model sees every tool as a function with a name of its own.
struct ResponseTool {
  std::string name;
  std::string group;    // its namespace, if it has one
  bool custom = false;  // it takes free text, which the model writes as the parameter `input`
};
using ResponseTools = std::map<std::string, ResponseTool>;  // by the name that the model sees

// Fills `tools`.
Json response_as_chat(const Field& body, const ServedModel& model, ResponseTools& tools);

}  // namespace nybble::server
