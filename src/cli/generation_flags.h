// --generation-config and --override-generation-config: the sampling of requests that give none.
#pragma once

#include <string>

#include "checkpoint/model_config.h"
#include "cli/command.h"
#include "server/admission.h"

namespace nybble::cli {

class GenerationFlags {
 public:
  Flag source_flag();
  Flag override_flag();

  // `defaults` are the checkpoint's on entry. Its end tokens always stay.
  void apply(GenerationDefaults& defaults, server::AdmissionOptions& admission) const;

 private:
  // JSON objects.
  std::string replacement_;  // empty keeps the checkpoint's
  std::string overrides_ = "{}";
};

}  // namespace nybble::cli
