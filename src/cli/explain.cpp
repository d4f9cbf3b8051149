// nybble explain
#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "cli/command.h"
#include "cli/explanation.h"
#include "cli/output.h"
#include "engine/startup/estimates.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

constexpr std::string_view kEstimatesNote =
    "Estimated times only rank the kernels. They are not this device's speeds; nybble tune "
    "measures those.";

// Such as "8 of 256 experts and the shared one".
std::string experts_text(const RouteShape& route) {
  if (route.routed == 0) return "the shared expert";
  if (route.is_partial()) {
    return format_text("{} of {} experts (this rank has {})", route.top_k, route.whole().routed,
                       route.routed);
  }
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

void print_details(const Explanation& explanation) {
  if (const MemoryPlan& memory = explanation.plan.memory; memory.refusal.empty()) {
    const TimeBudget budget = estimate_time_budget(explanation.needs, explanation.plan.selections,
                                                   explanation.rules.device, memory);
    const auto tokens = [&](int context_len) {
      return std::min(budget.step_tokens(1, context_len), memory.max_num_batched_tokens);
    };
    print_line(
        "Beside a stream, a prompt's steps have {} tokens, and {} at the end of the context.",
        tokens(0), tokens(memory.max_model_len));
  }
  print_line("{}\n", kEstimatesNote);
  for (int index = 0; index < std::ssize(explanation.needs.operations); ++index) {
    if (explanation.runs(index)) print_operation(explanation, index);
  }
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
          {"expert_cache_bytes", bytes.experts},
          {"cached_experts", memory.cached_experts > 0 ? Json(memory.cached_experts) : Json()},
          {"host_bytes", memory.on_host.arena()},
          {"host_experts_bytes", memory.on_host.experts},
          {"host_embedding_bytes", memory.on_host.weights},
          {"tower_bytes", bytes.tower},
          {"workspace_bytes", bytes.workspace},
          {"step_buffers_bytes", bytes.step_buffers},
          {"graphs_bytes", bytes.graphs},
          {"driver_bytes", bytes.driver},
          {"recurrent_state_bytes", bytes.state},
          {"kv_cache_bytes", bytes.cache},
          {"kv_cache_tokens", memory.cache_tokens},
          {"snapshots", memory.snapshots()},
          {"host_snapshots", memory.host_slots},
          {"host_snapshots_bytes", memory.on_host.state},
          {"max_model_len", memory.max_model_len},
          {"max_num_seqs", memory.max_num_seqs},
          {"max_num_batched_tokens", memory.max_num_batched_tokens}};
}

Json images_json(const Explanation& explanation) {
  const MemoryPlan& memory = explanation.plan.memory;
  if (memory.max_image_tokens == 0) return {};
  return {
      {"max_pixels", int64_t{memory.max_image_tokens} * explanation.needs.tower.pixels_per_token},
      {"max_tokens", memory.max_image_tokens},
      {"host_tower_bytes", memory.on_host.tower},
      {"host_cache_bytes", memory.on_host.cache}};
}

Json ceilings_json(const Explanation& explanation) {
  if (!explanation.ceilings) return {};
  return {{"decode_tokens_per_second", explanation.ceilings->decode},
          {"prefill_tokens_per_second", explanation.ceilings->prefill},
          {"prompt_tokens", explanation.ceilings->prompt_tokens}};
}

void print_explanation_json(const Explanation& explanation, const std::string& advice) {
  const DeviceInfo& device = explanation.rules.device;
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
                 {"memory", memory_json(explanation.plan.memory)},
                 {"advice", advice.empty() ? Json() : Json(advice)}};
  for (const MemoryPlan& rank : explanation.ranks) {
    if (explanation.ranks.size() > 1) report.append("ranks", memory_json(rank));
  }
  report.add("host_tier_bytes", explanation.host_tier_bytes);
  report.add("images", images_json(explanation));
  report.add("ceilings", ceilings_json(explanation));
  report.append("notes", kEstimatesNote);
  for (int index = 0; index < std::ssize(explanation.needs.operations); ++index) {
    if (explanation.runs(index)) report.append("layers", operation_json(explanation, index));
  }
  print_line("{}", report.dump());
}

constexpr double kMaxCardGibibytes = 4096;

class Explain : public Command {
 public:
  Explain()
      : Command("explain", "Show whether a model fits, where memory goes, and which kernels run") {}

  std::vector<Flag> flags() override {
    std::vector<Flag> flags = engine_.after(
        {switch_flag("--verbose", "Add each layer's kernels, and why others lost", verbose_),
         json_flag(json_),
         {"--card-memory", "GIB", "Plan the card that --device names with this much memory",
          [this](const std::string& value) {
            card_bytes_ = static_cast<size_t>(parse_number(value, 1, kMaxCardGibibytes) * kGiB);
          }}});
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
    const Explanation explanation = explain(engine_.options(), card_bytes_);
    const std::string advice = best_flag(explanation, engine_.options());
    if (json_) {
      print_explanation_json(explanation, advice);
    } else {
      print_summary(explanation, advice);
      if (verbose_) {
        print_details(explanation);
      } else {
        print_line("--verbose has each layer's kernels, and why the others lost.");
      }
    }
    return 0;
  }

 private:
  EngineFlags engine_;
  std::unique_ptr<Command> serve_ = serve_command();
  std::optional<size_t> card_bytes_;
  bool verbose_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> explain_command() { return std::make_unique<Explain>(); }

}  // namespace nybble::cli
