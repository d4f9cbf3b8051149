// No card has timed these, so their costs are computed.
#include "kernels/catalog/blackwell_kernels.h"

#include <algorithm>

#include "kernels/catalog/cuda_rates.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

// Where reading the weights takes all the time, fewer terms cost the same, and the first kernel of
// the list, which is the most accurate, wins.
template <int kTerms, bool kFp8>
double scaled_mma_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, rows);
  const Rates rate = rates(device);
  const double tokens = round_up(static_cast<int>(load.rows), load.rows > kRunRows ? 128 : 16);
  const double product_time = kTerms * flops(problem, tokens) / (kFp8 ? rate.fp4 / 2 : rate.fp4);
  const double coding_time = 3 * load.rows * problem.weight.cols / rate.bytes;
  return kLaunchMicroseconds +
         load.experts * (coding_time + std::max(read_time(problem, device), product_time));
}

template <int kTerms, bool kFp8>
size_t scaled_mma_workspace(const Problem& problem, const LaunchSize& size,
                            const DeviceInfo& device) {
  const bool dense = problem.op == Op::linear;
  const ScaledMmaScratch scratch(
      problem.weight.cols, size.rows * (dense ? 1 : problem.route.slots()),
      dense ? ceil_div(size.rows, kRunRows) : problem.route.runs(size.rows), kTerms, kFp8);
  return scratch.bytes(dense && size.rows > kRunRows ? 2 : 1, device.num_sms);
}

// Around the product, the weights, the input and the output each take a pass of their own.
double library_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight;
  const Rates rate = rates(device);
  const double weight_time = read_time(problem, device);
  return 20 + 2 * weight_time +
         std::max(weight_time, flops(problem, round_up(rows, 128)) / rate.fp4) +
         rows * (3.0 * weight.cols + 4.0 * weight.rows()) / rate.bytes;
}

template <int kBits>
constexpr KernelInfo fp4_kernel(Op op, std::string_view name) {
  constexpr int kTerms = fp4_terms(kBits);
  return {.name = name,
          .summary = kTerms == 3   ? "takes the input as a sum of three NVFP4 terms, on FP4 units"
                     : kTerms == 2 ? "takes the input as a sum of two NVFP4 terms, on FP4 units"
                                   : "rounds the input to NVFP4, for FP4 units",
          .op = op,
          .device = DeviceKind::cuda,
          .needs = kFp4Units | kScaledMma | kTma,
          .shared_bytes = kScaledMmaSharedBytes,
          .layout = Layout::fp4_tiles,
          .matrix_unit = MatrixUnit::fp4,
          .activation_bits = kBits,
          .takes_norm = op == Op::linear,
          .takes_next = op == Op::linear && kTerms == 1,
          .declines = nvfp4_declines,
          .workspace_bytes = scaled_mma_workspace<kTerms, false>,
          .cost = scaled_mma_cost<kTerms, false>};
}

constexpr KernelInfo kKernels[] = {
    fp4_kernel<16>(Op::linear, "linear_fp4x3"),
    fp4_kernel<8>(Op::linear, "linear_fp4x2"),
    fp4_kernel<4>(Op::linear, "linear_fp4x1"),
    fp4_kernel<16>(Op::expert_linear, "expert_fp4x3"),
    fp4_kernel<8>(Op::expert_linear, "expert_fp4x2"),
    fp4_kernel<4>(Op::expert_linear, "expert_fp4x1"),
    {.name = "linear_fp8_mma",
     .summary = "quantizes the input with the checkpoint's scale, for FP8 units at their full rate",
     .op = Op::linear,
     .device = DeviceKind::cuda,
     .needs = kFp8Units | kScaledMma | kTma,
     .shared_bytes = kScaledMmaSharedBytes,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .takes_norm = true,
     .takes_next = true,
     .min_tokens = 9,
     .declines = static_fp8_declines,
     .workspace_bytes = scaled_mma_workspace<1, true>,
     .cost = scaled_mma_cost<1, true>},
    {.name = "linear_cublaslt_fp4",
     .summary =
         "rounds the input to NVFP4, and unpacks a slab of weights for cuBLASLt's FP4 product",
     .op = Op::linear,
     .device = DeviceKind::cuda,
     .needs = kFp4Units,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::fp4,
     .activation_bits = 4,
     .rounds_products = true,
     .takes_norm = true,
     .min_tokens = 17,
     .declines = nvfp4_declines,
     .workspace_bytes = requantized_workspace,
     .cost = library_cost},
};

}  // namespace

std::span<const KernelInfo> blackwell_kernels() { return kKernels; }

}  // namespace nybble
