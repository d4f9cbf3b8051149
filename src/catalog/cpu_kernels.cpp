#include "catalog/catalog.h"
#include "catalog/cpu_panels.h"
#include "catalog/layouts.h"
#include "core/error.h"

namespace nybble {
namespace {

std::optional<std::string> unless_in_panels(const Problem& problem) {
  const WeightFormat& format = problem.weight.format;
  const bool fp4 = format.element == Element::e2m1;
  if (format.group_size != (fp4 ? kNvfp4Group : 0)) {
    return format_text("it does not read scales for groups of {}", format.group_size);
  }
  const int multiple = fp4 ? kNvfp4Group : 8;
  if (problem.weight.cols % multiple != 0) {
    return format_text("{} columns are not a multiple of {}", problem.weight.cols, multiple);
  }
  return std::nullopt;
}

constexpr KernelInfo kKernels[] = {
    {.name = "embed",
     .summary = "gathers rows from the panels",
     .op = Op::embed,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels},
    {.name = "norm", .summary = "RMS norm", .op = Op::norm},
    {.name = "linear_plain",
     .summary = "scalar products, one weight row at a time",
     .op = Op::linear,
     .layout = Layout::cpu_panels,
     .declines = unless_in_panels},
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
