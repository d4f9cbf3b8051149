// Scalar access to the layout of kernels/catalog/cpu_panels.h.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/catalog/cpu_panels.h"
#include "kernels/cpu/threads.h"
#include "ops/linear/linear.h"

namespace nybble::cpu {

void write_panels(const HostWeight& weight, uint8_t* destination, Threads& threads);

// The global scale of each row of a panel.
std::array<float, kPanelRows> panel_global_scales(const PackedWeight& weight, int expert,
                                                  int panel);
std::array<float, kPanelRows> panel_biases(const LinearArgs& args, int expert, int panel);

}  // namespace nybble::cpu
