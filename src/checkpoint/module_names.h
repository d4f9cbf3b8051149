// What a module's name says about it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace nybble {

inline constexpr const char* kFlatPrefix = "model.";
inline constexpr const char* kNestedPrefix = "model.language_model.";

// As transformers names it, where an exporter wrote vLLM's name or misplaced a tree of modules.
std::string usual_name(std::string name);

// As "model.layers.N...", whichever prefix the checkpoint uses.
std::string common_name(const std::string& module);

inline bool is_embedding(std::string_view module) { return module.ends_with("embed_tokens"); }

// Of the routed experts, or of the shared one.
inline bool is_router(std::string_view module) {
  return module.ends_with(".mlp.gate") || module.ends_with(".mlp.shared_expert_gate");
}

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
