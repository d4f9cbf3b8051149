#include "graph/executable.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "device/communicator.h"
#include "kernels/catalog/kernel_fault.h"

namespace nybble {
namespace {

// The last range has no end.
template <class Range>
const Range& range_for(const std::vector<Range>& ranges, int num_tokens) {
  return *std::ranges::lower_bound(ranges, num_tokens, {}, &Range::max_tokens);
}

}  // namespace

Executable::Executable(const Graph& graph, const Analysis& analysis,
                       std::span<const Selection> selections, Addresses addresses,
                       const ModelBuffers& buffers, Backend& backend)
    : backend_(backend),
      nodes_(graph.nodes()),
      operations_(analysis.operations),
      addresses_(std::move(addresses)),
      workspace_(buffers.workspace) {
  std::map<std::string, int> layers;  // by module
  std::vector<int> visits;
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (operations_[node] < 0 || !nodes_[node].problem.is<FetchExpertsProblem>()) continue;
    expert_visits_.emplace(node, visits.size());
    visits.push_back(layers.try_emplace(nodes_[node].module, layers.size()).first->second);
  }
  if (buffers.experts)
    experts_ = std::make_unique<ExpertCache>(backend, *buffers.experts, std::move(visits));
  by_type_.fill(-1);
  for (int index = 0; index < std::ssize(selections); ++index) {
    if (selections[index].choices.empty()) throw std::logic_error("an operation has no kernel");
    by_type_[analysis.needs.operations[index].problem.index()] = index;
    std::vector<Kernel>& kernels = kernels_.emplace_back();
    for (const KernelChoice& choice : selections[index].choices) {
      const Launcher* launcher = backend.find_launcher(choice.kernel->name);
      if (launcher == nullptr) throw std::logic_error("a chosen kernel has no launcher");
      kernels.push_back({choice.max_tokens, choice.kernel, launcher});
    }
  }
  for (int stage = 0; stage < kStageCount; ++stage) {
    programs_[stage] = compile(graph, analysis, selections, static_cast<Stage>(stage));
  }
}

void Executable::run(Stage stage, const Step& step, Blocks blocks) const {
  const Program& program = range_for(programs_[static_cast<int>(stage)], step.num_tokens);
  const bool streams = stage == Stage::decoder && streams_experts(step);
  if (streams) experts_->begin_streaming();
  for (const Launch& each : program.launches) {
    if (blocks == Blocks::all || each.distinct) launch(each, step);
  }
  if (streams) experts_->end_streaming();
}

void Executable::watch_kernels(bool on) {
  watching_ = on;
  if (peers() != nullptr) peers()->is_alone = on;
}

// A step without prompts may be a graph, which the host takes no part in.
bool Executable::streams_experts(const Step& step) const {
  return experts_ && step.prefills.count > 0 && experts_->streams(step.num_tokens);
}

void Executable::fetch_experts(int node, const Step& step) const {
  if (!experts_) return;
  const int visit = expert_visits_.at(node);
  if (streams_experts(step)) return experts_->await_visit(visit);
  OpArgs args = bind(node, step);
  experts_->bind(visit, std::get<FetchExpertsArgs>(args));
  call(operations_[node], step.num_tokens, args);
}

void Executable::commit(const Step& step) const {
  for (const Launch& each : programs_[static_cast<int>(Stage::decoder)].front().launches) {
    if (nodes_[each.node].domain == Domain::verified) launch(each, step);
  }
}

void Executable::launch(int num_tokens, const OpArgs& args) const {
  if (by_type_[args.index()] < 0) throw std::logic_error("an operation is missing from the plan");
  call(by_type_[args.index()], num_tokens, args);
}

OpArgs Executable::bind(int node, const Step& step, const Batch& batch) const {
  return nodes_[node].bind({addresses_, nodes_[node], step, batch});
}

void Executable::launch(const Launch& launch, const Step& step) const {
  const ProfiledRange range(backend_, nodes_[launch.node].name.c_str());
  const Domain domain = nodes_[launch.node].domain;
  const int operation = operations_[launch.node];
  if (nodes_[launch.node].problem.is<FetchExpertsProblem>())
    return fetch_experts(launch.node, step);
  if (domain == Domain::verified) {
    if (step.verifies()) call(operation, step.verified_count, bind(launch.node, step));
    return;
  }
  if (domain != Domain::tokens) return launch_batches(launch.node, step);

  if (const std::optional<WeightId> weight = nodes_[launch.node].weight) fetch(*weight);
  OpArgs args = bind(launch.node, step);
  NormArgs norm{};
  LinearArgs sibling{};
  LinearArgs next{};
  const auto fuse = [&]<class Args>(std::optional<int> node, Args& storage) {
    return node ? &(storage = std::get<Args>(bind(*node, step))) : nullptr;
  };
  if (auto* linear = std::get_if<LinearArgs>(&args)) {
    linear->norm = fuse(launch.fused.norm, norm);
    linear->sibling = fuse(launch.fused.sibling, sibling);
    linear->next = fuse(launch.fused.next, next);
  }
  if (auto* sum = std::get_if<AllReduceArgs>(&args)) fuse(launch.fused.norm, sum->norm);
  MoeArgs moe{};
  if (launch.fused.route) {
    fuse(launch.fused.route, moe.route);
    fuse(launch.fused.down, moe.down);
    fuse(launch.fused.combine, moe.combine);
    std::get<ExpertLinearArgs>(args).moe = &moe;
  }
  call(operation, step.num_tokens, args);
  if (const auto* embed = std::get_if<EmbedArgs>(&args)) {
    // A rank may have looked up only some columns.
    auto* whole = reinterpret_cast<float*>(address(nodes_[launch.node].writes.front()));
    for (const auto& [first_token, rows, bytes] : step.image_rows) {
      backend_.copy(whole + int64_t{first_token} * embed->stride, rows, bytes);
    }
  }
}

void Executable::launch_batches(int index, const Step& step) const {
  const Node& node = nodes_[index];
  const int operation = operations_[index];
  // The recurrent delta rule is quick for one short chunk, and slow for many.
  const bool is_delta = node.problem.is<GatedDeltaProblem>();
  const auto tokens_of = [&](const Batch& batch) {
    return is_delta && batch.max_query_len > 1 ? batch.num_tokens : batch.max_query_len;
  };
  const auto run_batch = [&](const Batch& batch) {
    if (batch.count == 0 || (node.takes && !node.takes(batch))) return;
    call(operation, tokens_of(batch), bind(index, step, batch));
  };
  if (node.domain == Domain::images) return run_batch(step.images);
  if (!step.verifies() || node.domain != Domain::unverified) run_batch(step.decodes);
  const MidStepSnapshot* snapshot = node.state ? step.snapshot : nullptr;
  if (snapshot == nullptr) return run_batch(step.prefills);
  if (const int tokens = tokens_of(step.prefills);
      snapshot->device_slot && range_for(kernels_[operation], tokens).info->saves_snapshots) {
    OpArgs args = bind(index, step, step.prefills);
    std::get<GatedDeltaArgs>(args).snapshot = {snapshot->before.num_tokens, *snapshot->device_slot};
    return call(operation, tokens, args);
  }
  run_batch(snapshot->before);
  snapshot->save(static_cast<int>(*node.state));
  run_batch(snapshot->after);
}

void Executable::fetch(WeightId weight) const {
  const auto& [to, from, bytes] = addresses_.weight_fetches[static_cast<int>(weight)];
  if (bytes > 0) backend_.copy(to, from, bytes);
}

void Executable::call(int operation, int num_tokens, const OpArgs& args) const {
  const Kernel& kernel = range_for(kernels_[operation], num_tokens);
  if (!watching_) return (*kernel.launcher)(args, workspace_);
  try {
    (*kernel.launcher)(args, workspace_);
    backend_.synchronize();
  } catch (const Error& error) {
    throw KernelFault(*kernel.info, error);
  }
}

}  // namespace nybble
