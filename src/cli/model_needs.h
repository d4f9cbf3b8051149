// What a model asks of a device, for the commands that do not read its weights.
#pragma once

#include <string>

#include "engine/startup/design.h"

namespace nybble::cli {

struct DescribedModel {
  ModelDesigns designs;
  std::string note;  // why weights that are present were passed over, if they were

  const std::string& architecture() const { return designs.checkpoint().config().architecture; }
  const ModelNeeds& needs() const { return designs.chosen().blueprint.needs(); }
};

// From the config files, and the tensors' headers if they are there. Downloads no weights.
DescribedModel describe_checkpoint(const EngineOptions& options);

}  // namespace nybble::cli
