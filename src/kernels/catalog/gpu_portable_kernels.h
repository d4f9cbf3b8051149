// The declarations of the kernels that every GPU back end has, and helpers for declaring its own.
#pragma once

#include <vector>

#include "kernels/catalog/catalog.h"

namespace nybble {

// The portable kernels, and then a back end's tuned ones. Unless they say otherwise, those use BF16
// tensor cores, and the GEMMs among them read the back end's usual layout.
std::vector<KernelInfo> gpu_catalog(DeviceKind device,
                                    std::initializer_list<std::span<const KernelInfo>> tuned);

// A cost, for kernels whose order alone is known.
template <int kFixed, int kPerToken = 0>
double linear_in_tokens(const Problem& /*problem*/, int num_tokens, const DeviceInfo& /*device*/) {
  return kFixed + 1.0 * kPerToken * num_tokens;
}

// For kernels that read their input eight columns at a time.
std::optional<std::string> ragged_width_declines(const Problem& problem);
// For kernels that take the checkpoint's FP8 weights and input scale as they are.
std::optional<std::string> static_fp8_declines(const Problem& problem);

// For kernels that take NVFP4 weights alone.
std::optional<std::string> nvfp4_declines(const Problem& problem);
// For kernels that quantize their input in a pass that can compute the norm first.
Fusions fuses_norm(const Problem& problem, const Neighbors& neighbors, int num_tokens,
                   const DeviceInfo& device);
// What the kernels that compute a whole mixture take: gated experts with no biases, and a softmax.
bool is_plain_mixture(const Problem& gate_up, const ExpertLinearProblem& down);
// For attention on tensor cores.
std::optional<std::string> head_size_declines(const Problem& problem);
std::optional<std::string> prefill_attention_declines(const Problem& problem);
// For attention with FP8 products. It leaves drafts to be verified as decode would compute them.
std::optional<std::string> fp8_attention_declines(const Problem& problem);
inline constexpr int kMinFp8AttentionTokens = 17;
// For the chunked delta rule.
size_t delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device);
// For patch_attention.
size_t patch_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device);

// If each token chooses its experts at random: how many it reaches, and the tokens of each.
struct ExpertLoad {
  double experts;
  double num_tokens;
};
// A dense layer is one expert with all the tokens.
ExpertLoad expert_load(const Problem& problem, int tokens);

}  // namespace nybble
