// The flags that every command with a model shares: vLLM's spellings, and our own.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"
#include "server/text_model.h"

namespace nybble::cli {

class EngineFlags {
 public:
  EngineFlags() = default;
  // For a command that must repeat itself. Otherwise --seed is new at each start.
  explicit EngineFlags(uint64_t default_seed) : default_seed_(default_seed) {}

  // A command's own flags, followed by these.
  std::vector<Flag> after(std::vector<Flag> own);
  // Throws if no model was named, or if a flag does not go with it.
  const EngineOptions& options() const;

  const TextOptions& text() const { return text_; }
  // --served-model-name, which the other commands accept so that a serve line works with them.
  const std::vector<std::string>& served_names() const { return served_names_; }

 private:
  std::optional<uint64_t> default_seed_;
  EngineOptions options_;
  TextOptions text_;
  std::vector<std::string> served_names_;
  std::string draft_model_;
  mutable std::string quantization_;  // until it has been checked, which may ask the Hub
};

// --device and --threads alone.
std::vector<Flag> device_flags(EngineOptions& options);

}  // namespace nybble::cli
