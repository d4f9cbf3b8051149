// The nodes by which a graph's rank meets the others.
#include <algorithm>
#include <ranges>

#include "graph/binding.h"

namespace nybble {

Value Graph::as_term(Value branch) {
  values_[branch.id].is_term = sums_ && !shard().is_whole();
  return branch;
}

// The stage's last all_reduce can leave its branch cleared, which saves a launch.
Value Graph::add_accumulator(const std::string& name, int width) {
  const Value value = as_term(add_value(Scalar::f32, width));
  if (!values_[value.id].is_term) return value;
  for (Node& node : std::views::reverse(nodes_)) {
    auto* sum = std::get_if<AllReduceProblem>(&node.problem);
    if (sum == nullptr) continue;
    if (node.stage != stage_ || node.reads.size() < 2 || sum->width != width || sum->clears_branch)
      break;
    sum->clears_branch = true;
    values_[value.id].home = values_[node.reads.front().id].home;
    return value;
  }
  clear(name, value);
  return value;
}

// It is named after the last node that wrote the branch.
void Graph::sum_terms(Value branch, std::optional<Value> residual) {
  Storage& storage = values_[branch.id];
  storage.is_term = storage.stale = false;
  const Node& writer = *std::find_if(nodes_.rbegin(), nodes_.rend(), [&](const Node& node) {
    return std::ranges::count(node.writes, branch.id, &Value::id) != 0;
  });
  record({.name = writer.name.substr(0, writer.name.rfind('.')) + ".all_reduce",
          .module = writer.module,
          .problem = AllReduceProblem{branch.width, shard_.size},
          .reads = residual ? std::vector{branch, *residual} : std::vector{branch},
          .writes = {residual.value_or(branch)},
          .bind = [=](const Binding& at) {
            return AllReduceArgs{
                .peers = at.peers(),
                .branch = at.value<void>(branch),
                .dtype = branch.type == Scalar::f32 ? OutputType::f32 : OutputType::bf16,
                .residual = residual ? at.value<float>(*residual) : nullptr,
                .clears_branch = at.problem().as<AllReduceProblem>().clears_branch,
                .num_tokens = at.step.num_tokens,
                .width = branch.width,
                .stride = branch.stride()};
          }});
  values_[branch.id].stale = residual.has_value();
}

void Graph::gather(const std::string& name, Value value, int unit) {
  if (shard().is_whole()) return;
  value.expect(Scalar::f32);
  record({.name = name + ".all_gather",
          .module = nodes_.back().module,
          .problem = AllGatherProblem{value.width},
          .reads = {value},
          .writes = {value},
          .bind = [=, shard = shard_](const Binding& at) {
            return AllGatherArgs{.peers = at.peers(),
                                 .x = at.value<float>(value),
                                 .num_tokens = at.step.num_tokens,
                                 .width = value.width,
                                 .stride = value.stride(),
                                 .shard = shard,
                                 .unit = unit};
          }});
}

}  // namespace nybble
