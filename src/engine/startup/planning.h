// From options to a plan. The engine and `nybble explain` both come through here.
#pragma once

#include <string>
#include <vector>

#include "device/backend.h"
#include "engine/engine.h"
#include "engine/options.h"
#include "engine/startup/memory_plan.h"
#include "graph/selector.h"

namespace nybble {

struct Plan {
  std::vector<Selection> selections;  // one per operation
  MemoryPlan memory;
};

// For a full build.
SelectionRules selection_rules(const EngineOptions& options, const DeviceInfo& device);
// For the kernels that this back end has, with the times that were measured on it, if any.
SelectionRules selection_rules(const EngineOptions& options, const Backend& backend);

MemoryRequest memory_request(const EngineOptions& options);

// The result may lack kernels, or not fit.
Plan make_plan(const ModelNeeds& needs, const SelectionRules& rules, const MemorySupply& supply,
               const EngineOptions& options);

// A plan that fits, and whose kernels have all passed their self-check on the device. Throws if
// there is none. The kernels that fail are added to `rules`.
Plan make_checked_plan(const ModelNeeds& needs, Backend& backend, const EngineOptions& options,
                       SelectionRules& rules);
// The same for each of a model's ranks. A kernel that fails on one is used on none.
std::vector<Plan> make_checked_plans(std::span<const ModelNeeds* const> needs,
                                     std::span<Backend* const> ranks, const EngineOptions& options,
                                     SelectionRules& rules);

// Fills in the sizes and the work.
void describe_plan(const ModelNeeds& needs, const Plan& plan, EngineInfo& info);
void log_plan(const ModelNeeds& needs, const Plan& plan, const DeviceInfo& device);

}  // namespace nybble
