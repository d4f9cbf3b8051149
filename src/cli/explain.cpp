// nybble explain
#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "cli/command.h"
#include "cli/model_needs.h"
#include "cli/output.h"
#include "engine/startup/advice.h"
#include "engine/startup/estimates.h"
#include "engine/startup/planning.h"
#include "kernels/catalog/named_gpus.h"
#include "kernels/open.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

struct Explanation {
  std::string architecture;
  DeviceInfo device;
  bool present = true;
  ModelNeeds needs;
  Speculation speculation = Speculation::none;
  std::string speculation_summary;
  Plan plan;
  std::vector<Unlock> unlocks;
  std::vector<std::string> notes;

  std::vector<KernelChoice> choices(int operation) const {
    const TokenScope scope = needs.operations[operation].scope;
    return plan.selections[operation].up_to(plan.memory.token_limit(scope));
  }

  // The layers that an operation's launch computes too, for a range of token counts.
  struct Fusion {
    int min_tokens;
    int max_tokens;
    std::vector<std::string> layers;
  };
  std::vector<Fusion> fusions(int index) const {
    const Operation& operation = needs.operations[index];
    const int limit = plan.memory.token_limit(operation.scope);
    std::vector<Fusion> found;
    for (const KernelChoice& choice : plan.selections[index].choices) {
      Fusion fusion{choice.min_tokens, std::min(choice.max_tokens, limit), {}};
      for (const std::optional<int> other : operation.neighbors.only(choice.fusions).all()) {
        if (other) fusion.layers.push_back(needs.operations[*other].name);
      }
      if (choice.min_tokens <= limit && !fusion.layers.empty()) found.push_back(std::move(fusion));
    }
    return found;
  }
};

std::string gpu_list() { return format_text("{}", fmt::join(gpu_names(), ", ")); }

Explanation explain(const EngineOptions& options) {
  DescribedModel model = describe_checkpoint(options);
  Explanation result{.architecture = model.spec.info().architecture};
  if (!model.note.empty()) result.notes.push_back(model.note);
  SelectionRules rules;
  MemorySupply supply;
  if (const auto card = find_named_gpu(options.device)) {
    result.present = false;
    rules = selection_rules(options, *card);
    supply = idle_supply(*card);
  } else {
    const std::string kind = options.device.substr(0, options.device.find(':'));
    if (kind != "auto" && kind != "cpu" && kind != "cuda" && kind != "hip") {
      fail("--device must be auto, cpu, cuda[:N], hip[:N] or one of these cards, not '{}': {}",
           options.device, gpu_list());
    }
    const OpenedBackend opened = open_backend(options.device, options.cpu_threads);
    if (!opened.note.empty()) result.notes.push_back(opened.note);
    rules = selection_rules(options, *opened.backend);
    const size_t free = opened.backend->free_bytes();
    supply = measured_supply(rules.device, free, free);
  }
  result.device = rules.device;
  model.spec.fit_to(rules, supply);
  result.needs = model.spec.needs();
  result.speculation = model.spec.method();
  result.speculation_summary = model.spec.summary();
  result.plan = make_plan(result.needs, rules, supply, options);
  const auto& [selections, memory] = result.plan;
  result.unlocks = find_unlocks(result.needs, rules, memory);
  for (std::string& note : missing_kernels(result.needs, selections, rules, memory)) {
    result.notes.push_back(std::move(note));
  }
  result.notes.emplace_back(
      "Estimated times only rank the kernels. They are not this device's speeds; nybble tune "
      "measures those.");
  return result;
}

// Of the weight, or of the cache. Empty for an operation that has neither.
std::string format_of(const Operation& operation) {
  const Problem& problem = operation.problem;
  if (operation.has_weight()) return format_name(problem.weight().format);
  const auto cache = [](const AttentionShape& shape) {
    return format_text("{} cache", shape.kv_format.name());
  };
  if (problem.is<AttentionProblem>()) return cache(problem.as<AttentionProblem>().shape);
  return problem.is<RopeCacheProblem>() ? cache(problem.as<RopeCacheProblem>().shape) : "";
}

// Such as "8 of 256 experts and the shared one".
std::string experts_text(const RouteShape& route) {
  if (route.routed == 0) return "the shared expert";
  return format_text("{} of {} experts{}", route.top_k, route.routed,
                     route.shared ? " and the shared one" : "");
}

void print_rejections(const std::vector<Rejection>& rejections) {
  for (const Rejection& rejected : rejections) {
    print_line("      not {} [{}]: {}", rejected.kernel->name, rejected.cause_name(),
               rejected.refusal.reason);
  }
}

void print_operation(const Explanation& explanation, int index) {
  const Operation& operation = explanation.needs.operations[index];
  const WeightDesc& weight = operation.problem.weight();
  std::string heading = operation.name;
  if (operation.count > 1) heading += format_text(" ({} layers)", operation.count);
  if (const std::string format = format_of(operation); !format.empty()) heading += ": " + format;
  if (operation.has_weight()) heading += format_text(", {} x {}", weight.size_n(), weight.size_k);
  if (operation.problem.is<ExpertLinearProblem>()) {
    heading += format_text(", {} for each token", experts_text(operation.problem.route()));
  }
  if (operation.tied_to) heading += ", shared with the embedding";
  print_line("{}", heading);

  const Selection& selection = explanation.plan.selections[index];
  if (selection.choices.empty()) {
    print_line("  no kernel");
    print_rejections(selection.unserved);
  }
  for (const KernelChoice& choice : explanation.choices(index)) {
    const KernelInfo& kernel = *choice.kernel;
    const std::string unit = kernel.matrix_unit == MatrixUnit::none
                                 ? "no matrix unit"
                                 : format_text("{} units", matrix_unit_name(kernel.matrix_unit));
    print_line("  {}: {} ({}, {}-bit activations{}): {}",
               rows_text(choice.min_tokens, choice.max_tokens), kernel.name, unit,
               kernel.activation_bits, kernel.requantizes ? " and weights" : "", choice.reason);
    print_rejections(choice.rejected);
  }
  for (const auto& [min_tokens, max_tokens, layers] : explanation.fusions(index)) {
    print_line("  for {}, that kernel also computes {}", rows_text(min_tokens, max_tokens),
               fmt::join(layers, layers.size() > 2 ? ", " : " and "));
  }
  for (const Unlock& unlock : explanation.unlocks) {
    if (unlock.operation != index) continue;
    print_line("  {} would run {} on the faster {}; {}", unlock.flag,
               rows_text(unlock.min_tokens, unlock.max_tokens), unlock.kernel->name,
               unlock.accuracy_cost);
  }
}

void print_memory(const MemoryPlan& memory, KvFormat kv_format, const DeviceInfo& device) {
  print_line("\nMemory");
  for (const auto& [name, bytes] : named_regions(memory.bytes)) {
    print_line("  {:<18}{:>12}", name, size_text(bytes));
  }
  print_line("  {:<18}{:>12} of a budget of {}", "planned", size_text(memory.bytes.total()),
             size_text(memory.budget_bytes));
  if (!memory.refusal.empty()) {
    print_line("\nIt does not fit: {}", memory.refusal);
    return;
  }
  print_line("\nA context of {} tokens, {} sequence{} at once and {} tokens a step.",
             memory.max_model_len, memory.max_num_seqs, memory.max_num_seqs == 1 ? "" : "s",
             memory.max_num_batched_tokens);
  print_line("The {} KV cache holds {} tokens, or {:.1f} full contexts.", kv_format.name(),
             memory.cache_tokens,
             static_cast<double>(memory.kv_blocks) / std::max(memory.context_blocks, 1));
  if (memory.snapshots() > 0) print_line("The prefix cache has {}.", snapshots_text(memory));
  if (const std::string margin = margin_text(memory, device); !margin.empty()) {
    print_line("The budget leaves at least {}.", margin);
  }
}

void print_report(const Explanation& explanation) {
  print_line("{} on {}{}", safe_for_terminal(explanation.architecture),
             describe_device(explanation.device),
             explanation.present ? "" : ", planned as for a full build on an idle card");
  for (const std::string& note : explanation.notes) print_line("{}", safe_for_terminal(note));
  print_line("");
  for (int index = 0; index < std::ssize(explanation.needs.operations); ++index) {
    print_operation(explanation, index);
  }
  print_memory(explanation.plan.memory, explanation.needs.kv_format, explanation.device);
  if (const MemoryPlan& memory = explanation.plan.memory; memory.refusal.empty()) {
    const TimeBudget budget =
        estimate_time_budget(explanation.needs, explanation.plan.selections, explanation.device);
    const auto tokens = [&](int context_len) {
      return std::min(budget.step_tokens(1, context_len), memory.max_num_batched_tokens);
    };
    print_line(
        "Beside a stream, a prompt's steps have {} tokens, and {} at the end of the context.",
        tokens(0), tokens(memory.max_model_len));
  }
  print_line("In this plan, {}.", safe_for_terminal(explanation.speculation_summary));
}

Json rejections_json(const std::vector<Rejection>& rejections) {
  Json list = Json::array();
  for (const Rejection& rejected : rejections) {
    list.push({{"name", rejected.kernel->name},
               {"cause", rejected.cause_name()},
               {"reason", rejected.refusal.reason}});
  }
  return list;
}

Json operation_json(const Explanation& explanation, int index) {
  const Operation& operation = explanation.needs.operations[index];
  const std::string format = format_of(operation);
  Json layer = {{"name", operation.name},   {"op", operation.problem.op()},
                {"count", operation.count}, {"format", format.empty() ? "none" : format},
                {"kernels", Json::array()}, {"fusions", Json::array()},
                {"unlocks", Json::array()}};
  if (const RouteShape& route = operation.problem.route(); route.experts() > 0) {
    layer.add("experts",
              {{"routed", route.routed}, {"chosen", route.top_k}, {"shared", route.shared}});
  }
  for (const KernelChoice& choice : explanation.choices(index)) {
    layer.append("kernels", {{"name", choice.kernel->name},
                             {"min_rows", choice.min_tokens},
                             {"max_rows", choice.max_tokens},
                             {"matrix_unit", matrix_unit_name(choice.kernel->matrix_unit)},
                             {"activation_bits", choice.kernel->activation_bits},
                             {"reason", choice.reason},
                             {"rejected", rejections_json(choice.rejected)}});
  }
  for (const auto& [min_tokens, max_tokens, layers] : explanation.fusions(index)) {
    layer.append("fusions",
                 {{"min_rows", min_tokens}, {"max_rows", max_tokens}, {"layers", layers}});
  }
  if (layer["kernels"].unused()) {
    layer.add("rejected", rejections_json(explanation.plan.selections[index].unserved));
  }
  for (const Unlock& unlock : explanation.unlocks) {
    if (unlock.operation != index) continue;
    layer.append("unlocks", {{"flag", unlock.flag},
                             {"kernel", unlock.kernel->name},
                             {"min_rows", unlock.min_tokens},
                             {"max_rows", unlock.max_tokens},
                             {"accuracy_cost", unlock.accuracy_cost}});
  }
  return layer;
}

Json memory_json(const MemoryPlan& memory) {
  const MemoryRegions& bytes = memory.bytes;
  return {{"planned_bytes", bytes.total()},
          {"budget_bytes", memory.budget_bytes},
          {"margin_bytes", memory.margin_bytes},
          {"fits", memory.refusal.empty()},
          {"refusal", memory.refusal.empty() ? Json() : Json(memory.refusal)},
          {"weights_bytes", bytes.weights},
          {"workspace_bytes", bytes.workspace},
          {"step_buffers_bytes", bytes.step_buffers},
          {"graphs_bytes", bytes.graphs},
          {"driver_bytes", bytes.driver},
          {"recurrent_state_bytes", bytes.state},
          {"kv_cache_bytes", bytes.cache},
          {"kv_cache_tokens", memory.cache_tokens},
          {"snapshots", memory.snapshots()},
          {"host_snapshots", memory.host_slots},
          {"host_snapshots_bytes", memory.host_bytes},
          {"max_model_len", memory.max_model_len},
          {"max_num_seqs", memory.max_num_seqs},
          {"max_num_batched_tokens", memory.max_num_batched_tokens}};
}

void print_explanation_json(const Explanation& explanation) {
  const DeviceInfo& device = explanation.device;
  Json report = {{"architecture", explanation.architecture},
                 {"device",
                  {{"name", device.name},
                   {"architecture", device.architecture},
                   {"memory_bytes", device.memory_bytes},
                   {"unified_memory", device.unified},
                   {"drives_display", device.drives_display},
                   {"present", explanation.present}}},
                 {"notes", explanation.notes},
                 {"speculation",
                  {{"method", speculation_name(explanation.speculation)},
                   {"most_drafts", explanation.needs.max_drafts},
                   {"summary", explanation.speculation_summary}}},
                 {"layers", Json::array()},
                 {"memory", memory_json(explanation.plan.memory)}};
  for (int index = 0; index < std::ssize(explanation.needs.operations); ++index) {
    report.append("layers", operation_json(explanation, index));
  }
  print_line("{}", report.dump());
}

class Explain : public Command {
 public:
  Explain() : Command("explain", "Show which kernels would run and why, and where memory goes") {}

  std::vector<Flag> flags() override {
    std::vector<Flag> flags = engine_.after({json_flag(json_)});
    for (Flag& flag : flags) {
      if (flag.names == "--device") flag.help += ", or a card that is not here: " + gpu_list();
    }
    // The rest of a serve line is parsed as serve parses it, and has no bearing on the plan.
    for (Flag& flag : serve_->flags()) {
      if (std::ranges::count(flags, flag.names, &Flag::names) > 0) continue;
      flag.help.clear();
      flags.push_back(std::move(flag));
    }
    return flags;
  }

  // A plan that does not fit is still an answer, so it does not change the exit status.
  int run() override {
    (json_ ? print_explanation_json : print_report)(explain(engine_.options()));
    return 0;
  }

 private:
  EngineFlags engine_;
  std::unique_ptr<Command> serve_ = serve_command();
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> explain_command() { return std::make_unique<Explain>(); }

}  // namespace nybble::cli
