#include "checkpoint/module_names.h"

#include <charconv>

namespace nybble {

std::string common_name(const std::string& module) {
  constexpr std::string_view kNested = kNestedPrefix;
  return module.starts_with(kNested) ? kFlatPrefix + module.substr(kNested.size()) : module;
}

std::optional<ExpertName> expert_name(std::string_view module) {
  constexpr std::string_view kExperts = ".mlp.experts.";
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
