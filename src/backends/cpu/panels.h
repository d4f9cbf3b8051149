// Scalar access to the layout of catalog/cpu_panels.h.
#pragma once

#include <array>
#include <cstdint>

#include "backends/cpu/threads.h"
#include "catalog/cpu_panels.h"

namespace nybble::cpu {

void write_panels(const HostWeight& weight, uint8_t* destination, Threads& threads);

// The multiplier of each row of a panel.
std::array<float, kPanelRows> panel_multipliers(const PackedWeight& weight, int expert, int panel);

}  // namespace nybble::cpu
