#include "catalog/catalog.h"
#include "catalog/cpu_panels.h"
#include "catalog/layouts.h"
#include "core/error.h"

namespace nybble {
namespace {

std::optional<std::string> unless_in_panels(const Problem& problem) {
  const WeightFormat& format = problem.weight.format;
  const bool fp4 = format.element == Element::e2m1;
  if (format.scale_type != (fp4 ? ScaleType::e4m3 : ScaleType::none)) {
    return format_text("it does not read scales for groups of {}", format.group_size);
  }
  const int multiple = fp4 ? kNvfp4Group : 8;
  if (problem.weight.cols % multiple != 0) {
    return format_text("{} columns are not a multiple of {}", problem.weight.cols, multiple);
  }
  return std::nullopt;
}

std::optional<std::string> unless_nvfp4(const Problem& problem) {
  if (problem.weight.format.element != Element::e2m1) return "it reads only NVFP4 weights";
  return unless_in_panels(problem);
}

size_t converted_input(const Problem& problem, const LaunchSize& size,
                       const DeviceInfo& /*device*/) {
  return size.rows * cpu::converted_row_bytes(problem.weight);
}

// Microseconds, from the weights that a Zen 2 core decodes, and multiplies, in one.
template <int kDecoded, int kMultiplied>
double linear_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const double weights = 1.0 * problem.weight.rows() * problem.weight.cols;
  return weights * (1.0 / kDecoded + 1.0 * rows / kMultiplied) / device.processors;
}

constexpr KernelInfo kKernels[] = {
    {.name = "embed",
     .summary = "gathers rows from the panels",
     .op = Op::embed,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels},
    {.name = "norm", .summary = "RMS norm", .op = Op::norm},
    {.name = "linear_plain",
     .summary = "plain loops, with no special instruction",
     .op = Op::linear,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels},
    {.name = "linear_f32",
     .summary = "weights decoded exactly, FP32 multiply-adds",
     .op = Op::linear,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels,
     .workspace_bytes = converted_input,
     .cost = linear_cost<10'000, 35'000>},
    {.name = "linear_int8",
     .summary = "exact NVFP4 weights, activations in int8 groups of 16",
     .op = Op::linear,
     .layout = Layout::cpu_panels,
     .matrix_unit = MatrixUnit::int8,
     .activation_bits = 8,
     .declines = unless_nvfp4,
     .workspace_bytes = converted_input,
     .cost = linear_cost<42'000, 47'000>},
    {.name = "swiglu", .summary = "silu(gate) * up", .op = Op::swiglu},
    {.name = "rope_cache",
     .summary = "head norms, rotation and the cache write",
     .op = Op::rope_cache},
    {.name = "attention", .summary = "online softmax, a page at a time", .op = Op::attention},
    {.name = "gated_delta", .summary = "the recurrent form in FP32", .op = Op::gated_delta},
    {.name = "sample", .summary = "selection without sorting", .op = Op::sample},
};

}  // namespace

std::span<const KernelInfo> cpu_kernels() { return kKernels; }

size_t cpu_panels_bytes(const WeightDesc& desc) {
  return cpu::panel_count(desc) * cpu::panel_bytes(desc);
}

}  // namespace nybble
