// Finds a model's folder, downloading it into the standard Hugging Face cache if need be.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace nybble {

struct HubOptions {
  std::string revision = "main";
  bool weights = true;  // false fetches only the configs, the tokenizer and the chat template
  std::vector<std::string> extra_files;         // fetched too, if the model has them
  std::chrono::milliseconds first_pause{1000};  // before a retry; later ones are longer
  // Gets the folder before its weights are downloaded, and may refuse it by throwing.
  std::function<void(const std::filesystem::path&)> check_configs;
};

// `model` is a folder or a Hub id.
std::filesystem::path resolve_model(const std::string& model, const HubOptions& options = {});

}  // namespace nybble
