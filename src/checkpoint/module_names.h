// How transformers and the exporters name modules, whatever the architecture.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

inline constexpr const char* kFlatPrefix = "model.";
inline constexpr const char* kNestedPrefix = "model.language_model.";
inline constexpr const char* kNestedPrefixes[] = {kNestedPrefix, "model.text_model.", "model.llm."};

// As transformers names it, where an exporter wrote vLLM's name or misplaced a tree of modules.
std::string usual_name(std::string name);

// As "model.layers.N...", whichever prefix the checkpoint uses.
std::string common_name(const std::string& module);

// A tree of modules that a checkpoint may hold, and that the decoder can do without.
struct UnservedPart {
  std::string_view module;  // "model.visual"
  const char* reason;
};
const UnservedPart* unserved_part(std::string_view tensor);  // null if it is in none

// The parts of "model.layers.0.mlp.experts.7.up_proj".
struct ExpertName {
  std::string_view experts;  // "model.layers.0.mlp.experts"
  int index;
  std::string_view projection;
};
std::optional<ExpertName> expert_name(std::string_view module);

}  // namespace nybble
