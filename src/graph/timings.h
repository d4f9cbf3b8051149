// What `nybble tune` measured on one device.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "kernels/catalog/catalog.h"

namespace nybble {

using KernelTimes = std::map<std::string, double, std::less<>>;  // name -> microseconds
using ProblemTimes = std::map<int, KernelTimes>;                 // by rows
using Timings = std::map<std::string, ProblemTimes>;             // by problem_key

// Kernels are timed alone. A built-in choice that would also compute a layer's norm saves a launch,
// so it keeps its place unless another is faster by more than this.
inline double head_start_microseconds(const KernelInfo& built_in) {
  return built_in.takes_norm ? 2 : 0;
}

// Such as "linear NVFP4 W4A16 17408+17408x5120 gated bf16". It is part of the tuning file's format.
std::string problem_key(const Problem& problem);

}  // namespace nybble
