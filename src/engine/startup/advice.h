// What stands between a plan and a faster one: the user's flags, or kernels that are not written.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/startup/memory_plan.h"
#include "graph/selector.h"

namespace nybble {

// A kernel that would win some tokens of an operation, given a flag.
struct Unlock {
  int operation;
  std::string flag;  // "--activation-bits 8"
  const KernelInfo* kernel;
  int min_tokens;
  int max_tokens;
  std::string accuracy_cost;
};

std::vector<Unlock> find_unlocks(const ModelNeeds& needs, const SelectionRules& rules,
                                 const MemoryPlan& memory);

// Sentences on what the device could do and no kernel does yet. They follow from the catalog, so
// each goes away when its kernel is added. One more says how a GPU without FP4 tensor cores runs
// FP4.
std::vector<std::string> missing_kernels(const ModelNeeds& needs,
                                         std::span<const Selection> selections,
                                         const SelectionRules& rules, const MemoryPlan& memory);

}  // namespace nybble
