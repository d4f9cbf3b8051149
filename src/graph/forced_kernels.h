// The kernels that --kernel names.
#pragma once

#include "graph/selector.h"

namespace nybble {

// Checks each OP=NAME against the catalog.
KernelNames parse_forced_kernels(std::span<const std::string> flags,
                                 std::span<const KernelInfo> catalog);

// Throws, with its reason, if a forced kernel serves no operation.
void require_forced_kernels(const ModelNeeds& needs, std::span<const Selection> selections,
                            const SelectionRules& rules);

// The --kernel flags under which the model runs without `avoided`. Empty if there are none.
std::string flags_to_avoid(const KernelInfo& avoided, const ModelNeeds& needs,
                           SelectionRules rules);

}  // namespace nybble
