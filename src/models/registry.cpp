#include "models/registry.h"

#include <algorithm>

#include "base/error.h"
#include "models/families.h"

namespace nybble {
namespace {

// A config may lack either name. Where it has both, they must be of one family.
const RegistryRow& find_row(const Json& config) {
  const std::vector<Json> classes = config["architectures"].items();
  const std::string architecture = classes.empty() ? "" : classes[0].text();
  const std::string type = config["model_type"].text_or("");
  const auto* by_type = std::ranges::find(kRegistry, type, &RegistryRow::model_type);
  const auto* by_class = std::ranges::find(kRegistry, architecture, &RegistryRow::architecture);
  if (architecture.empty()) by_class = by_type;
  if (type.empty()) by_type = by_class;
  if (by_type != std::end(kRegistry) && by_class != std::end(kRegistry) &&
      by_type->record == by_class->record) {
    return *by_class;
  }
  std::string known;
  for (const RegistryRow& row : kRegistry) {
    known += format_text("{}{}", known.empty() ? "" : ", ", row.model_type);
  }
  fail(
      "config.json: the architecture \"{}\" with model_type \"{}\" is not supported; use a causal "
      "language model of one of these types: {}",
      architecture, type, known);
}

}  // namespace

void require_known_family(const Json& config) { find_row(config); }

Model record_model(Graph& graph) {
  const Json& file = graph.checkpoint().files().config;
  const RegistryRow& row = find_row(file);
  const Config config(file);
  Model model = row.record(config, graph);
  model.info.architecture = row.architecture;
  model.unread_keys = config.account_for_keys();
  return model;
}

}  // namespace nybble
