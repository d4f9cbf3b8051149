#include "checkpoint/hub.h"

#include "checkpoint/files.h"
#include "core/error.h"

namespace nybble {

std::filesystem::path resolve_model(const std::string& model, const HubOptions& /*options*/) {
  if (!path_exists(model)) fail("there is no folder {}", model);
  return model;
}

}  // namespace nybble
