#include "cli/explanation.h"

#include "base/host.h"
#include "base/log.h"
#include "cli/model_needs.h"
#include "cli/speed.h"
#include "engine/ranks/rank_devices.h"
#include "engine/startup/rank_plans.h"
#include "engine/startup/tier_plan.h"
#include "kernels/catalog/gpu_rates.h"
#include "kernels/catalog/named_gpus.h"

namespace nybble::cli {
namespace {

constexpr int kCeilingPromptTokens = 8192;

std::optional<Explanation::Ceilings> ceilings_of(const Explanation& explanation) {
  const auto& [selections, memory] = explanation.plan;
  const auto is_unserved = [](const Selection& each) { return each.choices.empty(); };
  if (explanation.rules.device.kind == DeviceKind::cpu || !memory.refusal.empty() ||
      std::ranges::any_of(selections, is_unserved)) {
    return std::nullopt;
  }
  EngineInfo info;
  describe_plan(explanation.needs, explanation.plan, info);
  const DeviceLimits peaks = peak_limits(explanation.rules.device);
  const int prompt = std::min(kCeilingPromptTokens, memory.max_model_len);
  return {{decode_limit(info.work, peaks, 1, 0),
           prefill_limit(info.work, peaks, prompt, memory.max_num_batched_tokens), prompt}};
}

}  // namespace

std::string gpu_list() { return name_list(gpu_names()); }

Explanation explain(const EngineOptions& options, std::optional<size_t> card_bytes) {
  DescribedModel model = describe_checkpoint(options);
  Explanation result{.architecture = model.spec.info().architecture, .folder = model.folder};
  if (!model.note.empty()) result.notes.push_back(model.note);
  SelectionRules& rules = result.rules;
  MemorySupply& supply = result.supply;
  int gpus = 1;
  if (auto card = find_named_gpu(options.device)) {
    card->memory_bytes = card_bytes.value_or(card->memory_bytes);
    result.present = false;
    rules = selection_rules(options, *card);
    supply = idle_supply(*card);
  } else {
    const std::string kind = options.device.substr(0, options.device.find(':'));
    if (kind != "auto" && kind != "cpu" && kind != "cuda" && kind != "hip") {
      fail("--device must be auto, cpu, cuda[:N], hip[:N] or one of these cards, not '{}': {}",
           options.device, gpu_list());
    }
    if (card_bytes) fail("--card-memory needs a card's name, such as --device rtx4090");
    OpenedBackend opened = open_first_rank(options);
    if (!opened.note.empty()) result.notes.push_back(opened.note);
    const Backends backends = open_ranks(options, std::move(opened.backend));
    const std::vector<Backend*> ranks = pointers_to(backends);
    rules = rank_rules(options, ranks, /*has_library=*/ranks_per_device(ranks) == 1);
    supply = rank_supply(ranks, free_bytes_of(ranks));
    gpus = ranks.front()->device_count();
  }
  model.spec.fit_to(rules, supply);
  if (!model.spec.tower_fault().empty())
    result.notes.push_back(format_text("In this plan, {}.", model.spec.tower_fault()));
  result.needs = model.spec.needs();
  result.speculation = model.spec.method();
  result.speculation_summary = model.spec.summary();
  const RankSpecs specs(model.spec, rank_count(options));
  const std::vector<Plan> plans = make_plans(specs.needs(), rules, supply, options);
  for (const Plan& plan : plans) result.ranks.push_back(plan.memory);
  result.plan = plans.front();
  if (std::string& refusal = result.plan.memory.refusal; !refusal.empty())
    refusal += spare_gpus_text(gpus, options);
  const auto& [selections, memory] = result.plan;
  result.host_tier_bytes = host_tier_bytes(options, result.plan.memory, rules.device,
                                           result.present ? available_memory() : SIZE_MAX);
  result.ceilings = ceilings_of(result);
  result.unlocks = find_unlocks(result.needs, rules, memory);
  for (std::string& note : missing_kernels(result.needs, selections, rules, memory)) {
    result.notes.push_back(std::move(note));
  }
  return result;
}

std::optional<MemoryPlan> plan_again(const Explanation& explanation, EngineOptions options) {
  const QuietLog quiet;
  options.model = explanation.folder;
  try {
    DescribedModel model = describe_checkpoint(options);
    model.spec.fit_to(explanation.rules, explanation.supply);
    const ModelNeeds& needs = model.spec.needs();
    const RankSpecs specs(model.spec, rank_count(options));
    const Plan plan =
        make_plans(specs.needs(), explanation.rules, explanation.supply, options).front();
    require_kernels(needs, plan.selections);
    return plan.memory.refusal.empty() ? std::optional(plan.memory) : std::nullopt;
  } catch (const Error&) {  // as when the flags leave a forced kernel nothing to do
    return std::nullopt;
  }
}

std::string format_of(const Operation& operation) {
  const Problem& problem = operation.problem;
  if (operation.has_weight()) return format_name(problem.weight().format);
  const auto cache = [](const AttentionShape& shape) {
    return format_text("{} cache", shape.kv_format.name());
  };
  if (const AttentionShape* shape = problem.dense_attention()) return cache(*shape);
  return problem.is<RopeCacheProblem>() ? cache(problem.as<RopeCacheProblem>().shape) : "";
}

}  // namespace nybble::cli
