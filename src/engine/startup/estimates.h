// What steps will cost, by the times that `nybble tune` measured, or else by the costs that the
// plan's kernels declare.
#pragma once

#include <span>

#include "engine/scheduler/time_budget.h"
#include "engine/speculation/draft_depth.h"
#include "graph/limits.h"
#include "graph/selector.h"

namespace nybble {

StepCosts estimate_step_costs(const ModelNeeds& needs, std::span<const Selection> selections,
                              const DeviceInfo& device, const Limits& plan);

TimeBudget estimate_time_budget(const ModelNeeds& needs, std::span<const Selection> selections,
                                const DeviceInfo& device, const Limits& plan = {});

}  // namespace nybble
