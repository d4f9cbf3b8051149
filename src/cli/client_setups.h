// What each coding agent must be told to use a server.
#pragma once

#include <string>
#include <string_view>

namespace nybble::cli {

// A set-up names this variable, so that the key itself stays off the screen and out of files.
inline constexpr const char* kKeyVariable = "VLLM_API_KEY";

struct ServerFacts {
  std::string url;  // without /v1
  std::string model;
  int context = 0;
  bool has_key = false;
};

struct AgentClient {
  std::string_view name;
  // A shell script or a config file, whose first comment says how to use it.
  std::string (*setup)(const ServerFacts&);
};

// Throws "must be ...".
const AgentClient& client_named(std::string_view name);

}  // namespace nybble::cli
