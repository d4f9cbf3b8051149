#include "ops/ops.h"

namespace nybble {
namespace {

// What `field` gives for this problem, or an empty one if it does not compile for that operation.
template <class Field>
const Field& field_or_empty(const Problem& problem, auto field) {
  static const Field empty;
  const auto address = [&](const auto& each) -> const Field* {
    if constexpr (requires { field(each); }) return field(each);
    return &empty;
  };
  return *std::visit(address, problem);
}

}  // namespace

std::string_view Problem::op() const {
  return std::visit([]<class P>(const P& /*problem*/) { return P::Args::kOp; }, *this);
}

std::string Problem::key() const {
  return std::string(op()) + " " + std::visit([](const auto& each) { return each.key(); }, *this);
}

const WeightDesc& Problem::weight() const {
  return field_or_empty<WeightDesc>(*this,
                                    [](auto& of) -> decltype(&of.weight) { return &of.weight; });
}

const RouteShape& Problem::route() const {
  return field_or_empty<RouteShape>(*this,
                                    [](auto& of) -> decltype(&of.route) { return &of.route; });
}

bool Problem::operator==(const Problem& other) const {
  return static_cast<const Ops::Problem&>(*this) == static_cast<const Ops::Problem&>(other);
}

}  // namespace nybble
