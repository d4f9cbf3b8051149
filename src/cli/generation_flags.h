// --generation-config and --override-generation-config: the sampling of requests that give none.
#pragma once

#include "base/json.h"
#include "checkpoint/generation_defaults.h"
#include "cli/command.h"
#include "server/admission.h"

namespace nybble::cli {

class GenerationFlags {
 public:
  Flag source_flag();
  Flag override_flag();

  // `defaults` are the checkpoint's on entry. Its end tokens always stay. A max_new_tokens
  // among the overrides also cuts the answers of requests that ask for more.
  void apply(GenerationDefaults& defaults, server::AdmissionOptions& admission) const;

 private:
  Json replacement_;  // absent keeps the checkpoint's
  Json overrides_;
};

}  // namespace nybble::cli
