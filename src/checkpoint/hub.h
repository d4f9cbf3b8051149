// Finds a model's folder, downloading it into the standard Hugging Face cache if need be.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace nybble {

struct HubOptions {
  std::string revision = "main";
  bool weights = true;  // false fetches only the configs, the tokenizer and the chat template
  std::vector<std::string> extra_files;  // fetched too, if the model has them
};

// `model` is a folder or a Hub id.
std::filesystem::path resolve_model(const std::string& model, const HubOptions& options = {});

}  // namespace nybble
