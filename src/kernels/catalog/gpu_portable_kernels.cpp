#include "kernels/catalog/gpu_portable_kernels.h"

#include <cmath>

#include "base/error.h"
#include "kernels/catalog/gpu_geometry.h"

namespace nybble {
namespace {

size_t sample_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return sample_scratch_bytes(size.rows, problem.cols);
}

size_t route_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return route_scratch_bytes(size.rows, problem.route);
}

}  // namespace

std::vector<KernelInfo> portable_kernels(DeviceKind device) {
  const Layout layout = device == DeviceKind::hip ? Layout::cdna_tiles : Layout::gpu_tiles;
  std::vector<KernelInfo> kernels = {
      {.name = "embed",
       .summary = "gathers rows from the packed table",
       .op = Op::embed,
       .layout = layout},
      {.name = "norm", .summary = "a block per row", .op = Op::norm},
      {.name = "swiglu", .summary = "element by element", .op = Op::swiglu},
      {.name = "rearrange", .summary = "element by element", .op = Op::rearrange},
      {.name = "rope_cache", .summary = "a wave per head", .op = Op::rope_cache},
      {.name = "sample",
       .summary = "a block per row, with no sort",
       .op = Op::sample,
       .workspace_bytes = sample_workspace},
      {.name = "route",
       .summary = "a wave per token, and a sort by counting bits",
       .op = Op::route,
       .workspace_bytes = route_workspace},
      {.name = "combine", .summary = "a thread per token and 8 columns", .op = Op::combine},
      {.name = "gated_delta_verify",
       .summary =
           "applies the kept tokens, then runs and logs the drafts, with the state in registers",
       .op = Op::gated_delta_verify},
      {.name = "accept_drafts", .summary = "a thread per sequence", .op = Op::accept_drafts},
      {.name = "advance_drafts", .summary = "a thread per sequence", .op = Op::advance_drafts},
      {.name = "draft_input", .summary = "a block per half row", .op = Op::draft_input},
      {.name = "linear_plain",
       .summary = "FP32 multiply-adds on the packed weights",
       .op = Op::linear,
       .layout = layout},
      {.name = "expert_plain",
       .summary = "FP32 multiply-adds on the packed weights",
       .op = Op::expert_linear,
       .layout = layout},
      {.name = "attention_plain",
       .summary = "a wave per query and head, in FP32",
       .op = Op::attention},
      {.name = "gated_delta_recurrent",
       .summary = "convolution, recurrence and gated norm in one kernel, token by token",
       .op = Op::gated_delta,
       .cost = linear_in_rows<2, 2>},
      {.name = "delta_rule_recurrent",
       .summary = "token by token in FP32, with the state in registers",
       .op = Op::delta_rule,
       .cost = linear_in_rows<2, 1>},
      {.name = "solve_tril_plain",
       .summary = "forward substitution in FP32, a thread per column",
       .op = Op::solve_tril},
  };
  for (KernelInfo& kernel : kernels) kernel.device = device;
  return kernels;
}

std::optional<std::string> ragged_width_declines(const Problem& problem) {
  if (problem.weight.cols % 8 == 0) return std::nullopt;
  return "the weight's width is not a multiple of 8";
}

std::optional<std::string> static_fp8_declines(const Problem& problem) {
  if (problem.weight.format != kFp8Weights) {
    return format_text("it takes FP8 weights with an input scale, and these are {}",
                       format_name(problem.weight.format));
  }
  if (problem.weight.cols % 16 != 0) return "the weight's width is not a multiple of 16";
  return std::nullopt;
}

std::optional<std::string> nvfp4_declines(const Problem& problem) {
  if (problem.weight.format.element == Element::e2m1) return std::nullopt;
  return format_text("it takes NVFP4 weights, and these are {}",
                     format_name(problem.weight.format));
}

size_t requantized_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return RequantizedScratch(problem.weight, size.rows).bytes;
}

std::optional<std::string> head_size_declines(const Problem& problem) {
  const int size = problem.attention.head_dim;
  if (size == 64 || size == 128 || size == 256) return std::nullopt;
  return format_text("it takes heads of 64, 128 or 256, and these have {}", size);
}

size_t delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return DeltaScratch(problem.delta, size.rows, std::min(size.sequences, size.rows)).bytes;
}

ExpertLoad expert_load(const Problem& problem, int tokens) {
  if (problem.op == Op::linear) return {1, 1.0 * tokens};
  const RouteShape& shape = problem.route;
  double experts = shape.shared ? 1 : 0;
  if (shape.routed > 0) {
    experts += shape.routed * (1 - std::pow(1 - 1.0 * shape.chosen / shape.routed, tokens));
  }
  return {experts, 1.0 * tokens * shape.slots() / experts};
}

}  // namespace nybble
