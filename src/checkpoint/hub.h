// Finds a model's folder, downloading it into the standard Hugging Face cache if need be.
#pragma once

#include <filesystem>
#include <string>

namespace nybble {

struct HubOptions {
  std::string revision = "main";
  bool weights = true;  // false fetches only the configs, the tokenizer and the chat template
};

// `model` is a folder or a Hub id.
std::filesystem::path resolve_model(const std::string& model, const HubOptions& options = {});

}  // namespace nybble
