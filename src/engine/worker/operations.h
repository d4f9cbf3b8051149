// The operations that the engine launches itself, beside the model's.
#pragma once

#include <vector>

#include "engine/options.h"
#include "graph/needs.h"

namespace nybble {

inline std::vector<Operation> worker_operations(int vocab, Speculation method) {
  std::vector<Operation> operations = {{"prepare_step", PrepareProblem{}, TokenScope::logits},
                                       {"sample", SampleProblem{vocab}, TokenScope::logits},
                                       {"accept_drafts", AcceptProblem{}, TokenScope::logits}};
  if (method == Speculation::mtp) {
    operations.push_back({.name = "mtp.advance",
                          .problem = AdvanceProblem{},
                          .scope = TokenScope::logits,
                          .drafts = true});
  }
  return operations;
}

}  // namespace nybble
