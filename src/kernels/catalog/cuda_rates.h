// What the declarations of NVIDIA's kernels share, such as the rates that their costs assume.
#pragma once

#include "kernels/catalog/gpu_geometry.h"

namespace nybble {

std::span<const KernelInfo> blackwell_kernels();

inline constexpr double kLaunchMicroseconds = 4;

// In a microsecond: bytes read, and operations on each kind of matrix unit.
struct Rates {
  double bytes;
  double bf16;
  double fp8;
  double fp4;
};

// Hopper's are measured. The others are a share of the published figures of an A100, an RTX 3090,
// an RTX 4090, a B200, an RTX 5090 and a DGX Spark. FP8 on SM120 is the plain instruction's.
inline Rates rates(const DeviceInfo& device) {
  const std::string& target = device.architecture;
  if (target == "sm_80") return {1.7e6, 270e6, 0, 0};
  if (target == "sm_86" || target == "sm_87") return {0.85e6, 68e6, 0, 0};
  if (target == "sm_89") return {0.92e6, 155e6, 300e6, 0};
  if (target == "sm_121") return {0.24e6, 100e6, 200e6, 380e6};
  if ((device.features & kScaledMma) != 0) return {1.6e6, 200e6, 400e6, 1300e6};
  if ((device.features & kFp4Units) != 0) return {6.5e6, 1500e6, 2900e6, 5500e6};
  return {3.9e6, 720e6, 1350e6, 0};
}

template <CublasOperands kOperands>
size_t cublas_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  const auto& [weight, epilogue] = problem.as<LinearProblem>();
  return CublasScratch(weight, epilogue, size.num_tokens, kOperands).bytes;
}

// Of one matrix of a stack.
inline double flops(const Problem& problem, double num_tokens) {
  return 2.0 * num_tokens * problem.weight().size_n() * problem.weight().size_k;
}

inline double read_time(const Problem& problem, const DeviceInfo& device) {
  return static_cast<double>(problem.weight().stored_bytes()) / problem.weight().experts /
         rates(device).bytes;
}

}  // namespace nybble
