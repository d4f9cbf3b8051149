// What a chat template is given besides the conversation.
#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <string>
#include <string_view>

#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

struct TemplateVariables {
  Json trusted = Json::object();  // from the server's flags, and so free to spell control tokens
  Json given = Json::object();    // from the request; these win
};

// Reads reasoning_effort and chat_template_kwargs. The model must have a template.
TemplateVariables read_template_variables(const Field& body, const ServedModel& model);

// One of none, minimal, low, medium, high, xhigh and max.
bool is_effort(std::string_view name);

// The values of --default-chat-template-kwargs and --reasoning-effort-map, which may be empty.
Json read_default_variables(const std::string& flag);
std::map<std::string, std::string> read_effort_map(const std::string& flag);

}  // namespace nybble::server
