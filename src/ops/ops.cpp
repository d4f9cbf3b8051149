#include "ops/ops.h"

namespace nybble {

std::string_view Problem::op() const {
  return std::visit([]<class P>(const P& /*problem*/) { return P::Args::kOp; }, *this);
}

std::string Problem::key() const {
  return std::string(op()) + " " + std::visit([](const auto& each) { return each.key(); }, *this);
}

const WeightDesc& Problem::weight() const {
  static const WeightDesc none;
  const auto weight_of = [](const auto& each) -> const WeightDesc& {
    if constexpr (requires { each.weight; }) return each.weight;
    return none;
  };
  return std::visit(weight_of, *this);
}

const RouteShape& Problem::route() const {
  static const RouteShape none;
  const auto route_of = [](const auto& each) -> const RouteShape& {
    if constexpr (requires { each.route; }) return each.route;
    return none;
  };
  return std::visit(route_of, *this);
}

const AttentionShape* Problem::dense_attention() const {
  if (is<RelativeAttentionProblem>()) return &as<RelativeAttentionProblem>().shape.attention;
  return is<AttentionProblem>() ? &as<AttentionProblem>().shape : nullptr;
}

bool Problem::operator==(const Problem& other) const {
  return static_cast<const Ops::Problem&>(*this) == static_cast<const Ops::Problem&>(other);
}

}  // namespace nybble
