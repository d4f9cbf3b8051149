// What the declarations of NVIDIA's kernels share.
#pragma once

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/gpu_rates.h"

namespace nybble {

std::span<const KernelInfo> cuda_attention_kernels();
std::span<const KernelInfo> blackwell_kernels();

template <CublasOperands kOperands>
size_t cublas_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  const auto& [weight, epilogue] = problem.as<LinearProblem>();
  return CublasScratch(weight, epilogue, size.num_tokens, kOperands).bytes;
}

// Of expert_vector, in either layout.
int expert_vector_token_limit(const Problem& problem, const DeviceInfo& device);
Fusions expert_vector_fuses(const Problem& problem, const Neighbors& neighbors, int num_tokens,
                            const DeviceInfo& device);
double expert_vector_cost(const Problem& problem, int tokens, const DeviceInfo& device);

}  // namespace nybble
