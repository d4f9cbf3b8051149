// The environment variables of huggingface_hub, with its defaults.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace nybble {

struct HubSettings {
  std::string endpoint;  // with no slash at the end
  std::string token;     // empty if there is none
  std::filesystem::path cache;
  std::string certificates;  // a CA bundle; empty for the system's
  bool offline = false;
  bool withholds_token = false;
  long head_seconds = 10;                   // of silence, before a cached copy is used
  long stall_seconds = 60;                  // of silence, before a request is tried again
  std::chrono::milliseconds first_pause{};  // as in HubOptions
};

HubSettings read_hub_settings();

}  // namespace nybble
