// Scalar access to the layout of catalog/cpu_panels.h.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/threads.h"
#include "catalog/cpu_panels.h"
#include "ops/ops.h"

namespace nybble::cpu {

void write_panels(const HostWeight& weight, uint8_t* destination, Threads& threads);

// The multiplier of each row of a panel.
std::array<float, kPanelRows> panel_multipliers(const PackedWeight& weight, int panel);

void embed(const EmbedArgs& args, Workspace workspace, Threads& threads);
void linear_plain(const LinearArgs& args, Workspace workspace, Threads& threads);

}  // namespace nybble::cpu
