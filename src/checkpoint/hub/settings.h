// The environment variables of huggingface_hub, with its defaults.
#pragma once

#include <filesystem>
#include <string>

namespace nybble {

struct HubSettings {
  std::string endpoint;  // with no slash at the end
  std::string token;     // empty if there is none
  std::filesystem::path cache;
  std::string certificates;  // a CA bundle; empty for the system's
  bool offline = false;
};

HubSettings read_hub_settings();

}  // namespace nybble
