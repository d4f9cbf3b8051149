// The flags that every command with a model shares: vLLM's spellings, and our own.
#pragma once

#include <string>
#include <vector>

#include "cli/command.h"
#include "engine/options.h"

namespace nybble::cli {

class EngineFlags {
 public:
  // A command's own flags, followed by these.
  std::vector<Flag> after(std::vector<Flag> own);
  // Throws if no model was named.
  const EngineOptions& options() const;

  // --served-model-name, which the other commands accept so that a serve line works with them.
  const std::vector<std::string>& served_names() const { return served_names_; }

 private:
  EngineOptions options_;
  std::vector<std::string> served_names_;
};

// --device and --threads alone.
std::vector<Flag> device_flags(EngineOptions& options);

}  // namespace nybble::cli
