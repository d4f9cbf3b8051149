#include "checkpoint/module_names.h"

#include <charconv>
#include <utility>

namespace nybble {

std::string usual_name(std::string name) {
  static constexpr std::pair<std::string_view, std::string_view> kMoves[] = {
      {"language_model.model.", kNestedPrefix},
      {"language_model.lm_head", "lm_head"},
      {"language_model.mtp.", "mtp."},
      {"model.language_model.mtp.", "mtp."},
      {"model.language_model.visual.", "model.visual."}};
  for (const auto& [from, to] : kMoves) {
    if (name.starts_with(from)) name.replace(0, from.size(), to);
  }
  return name;
}

std::string common_name(const std::string& module) {
  std::string name = usual_name(module);
  for (const std::string_view nested : kNestedPrefixes) {
    if (name.starts_with(nested)) name.replace(0, nested.size(), kFlatPrefix);
  }
  return name;
}

const UnservedPart* unserved_part(std::string_view tensor) {
  constexpr const char* kVision = "vision tower: images are not served";
  constexpr const char* kAudio = "audio tower: audio is not served";
  constexpr const char* kMtp = "MTP layer: it does not draft";
  static constexpr UnservedPart kParts[] = {{"model.visual", kVision},
                                            {"visual", kVision},
                                            {"model.vision_model", kVision},
                                            {"model.connector", kVision},
                                            {"model.vision_tower", kVision},
                                            {"model.embed_vision", kVision},
                                            {"model.vision_embedder", kVision},
                                            {"model.vision_adapter", kVision},
                                            {"model.vision_projection", kVision},
                                            {"model.audio_tower", kAudio},
                                            {"model.embed_audio", kAudio},
                                            {"model.mtp", kMtp},
                                            {"mtp", kMtp}};
  for (const UnservedPart& part : kParts) {
    if (tensor.starts_with(part.module) && tensor.substr(part.module.size()).starts_with('.')) {
      return &part;
    }
  }
  return nullptr;
}

std::optional<ExpertName> expert_name(std::string_view module) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t start = module.find(kExperts);
  if (start == module.npos) return std::nullopt;
  const size_t number = start + kExperts.size();
  int index = 0;
  const auto parsed = std::from_chars(module.data() + number, module.data() + module.size(), index);
  const std::string_view rest = module.substr(parsed.ptr - module.data());
  if (parsed.ec != std::errc() || index < 0 || !rest.starts_with('.')) return std::nullopt;
  return ExpertName{module.substr(0, number - 1), index, rest.substr(1)};
}

}  // namespace nybble
