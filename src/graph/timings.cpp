#include "graph/timings.h"

#include "base/error.h"

namespace nybble {
namespace {

std::string weight_key(const WeightDesc& weight) {
  std::string rows;
  for (const int part : weight.part_rows)
    rows += format_text("{}{}", rows.empty() ? "" : "+", part);
  constexpr std::string_view kScales[] = {"", "", " bf16", " f16", " f32"};
  return format_text("{}{} {}x{}{}", format_name(weight.format),
                     kScales[static_cast<int>(weight.format.scale_type)], rows, weight.cols,
                     weight.gated ? " gated" : "");
}

std::string route_key(const RouteShape& shape) {
  return format_text("{}/{}{}{}", shape.chosen, shape.routed, shape.shared ? "+1" : "",
                     shape.renormalized ? "" : " raw");
}

std::string attention_key(const AttentionShape& shape) {
  return format_text("{}/{}x{}{} {}", shape.query_heads, shape.kv_heads, shape.head_dim,
                     shape.gated ? " gated" : "", shape.kv_type == KvType::bf16 ? "bf16" : "fp8");
}

std::string shape_key(const Problem& problem) {
  constexpr std::string_view kOutputs[] = {"bf16", "f32", "add_f32"};
  switch (problem.op) {
    case Op::embed:
      return weight_key(problem.weight);
    case Op::linear:
      return format_text("{} {}", weight_key(problem.weight),
                         kOutputs[static_cast<int>(problem.output)]);
    case Op::rope_cache:
    case Op::attention:
      return attention_key(problem.attention);
    case Op::gated_delta:
    case Op::delta_rule:
    case Op::gated_delta_verify:
      return format_text("{}/{}", problem.delta.key_heads, problem.delta.value_heads);
    case Op::route:
      return route_key(problem.route);
    case Op::expert_linear:
      return format_text("{} {}", weight_key(problem.weight), route_key(problem.route));
    case Op::combine:
      return format_text("{} {}", problem.cols, route_key(problem.route));
    default:
      return std::to_string(problem.cols);
  }
}

}  // namespace

std::string problem_key(const Problem& problem) {
  return format_text("{} {}", op_name(problem.op), shape_key(problem));
}

}  // namespace nybble
