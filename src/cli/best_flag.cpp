// The one flag that would help a plan most. A longer context counts before faster kernels, and each
// figure comes from planning again with that flag.
#include "cli/explanation.h"

namespace nybble::cli {
namespace {

// A smaller gain in context is not worth a flag's price.
constexpr double kWorthwhileGain = 1.25;
constexpr double kHighUtilization = 0.99;

struct FlagChange {
  std::string flag;
  std::string price;
  EngineOptions options;
};

// Of the flags that the user has left open.
std::vector<FlagChange> changes_for_room(const Explanation& plan, const EngineOptions& options) {
  std::vector<FlagChange> changes;
  const auto add = [&](std::string flag, std::string price) -> EngineOptions& {
    changes.push_back({std::move(flag), std::move(price), options});
    return changes.back().options;
  };
  if (!options.max_num_seqs && plan.plan.memory.max_num_seqs > kFewestOwnSequences) {
    add(format_text("--max-num-seqs {}", kFewestOwnSequences), "further requests wait their turn")
        .max_num_seqs = kFewestOwnSequences;
  }
  if (!options.kv_format && plan.needs.kv_format == kBf16Kv) {
    add("--kv-cache-dtype fp8", "keys and values are rounded to 8 bits").kv_format = kFp8Kv;
  }
  if (!options.kv_format && plan.needs.kv_format == kFp8Kv) {
    add("--kv-cache-dtype nvfp4", "keys and values are rounded to 4 bits").kv_format = kNvfp4Kv;
  }
  if (options.speculation.method == Speculation::automatic &&
      plan.speculation != Speculation::none) {
    add("--speculative-config none", "a step yields one token and no drafts").speculation.method =
        Speculation::none;
  }
  const bool shared = plan.rules.device.kind == DeviceKind::cpu || plan.rules.device.unified;
  if (options.gpu_memory_utilization == kDefaultUtilization && !options.kv_cache_bytes && !shared) {
    add(format_text("--gpu-memory-utilization {}", kHighUtilization),
        "other programs have almost none of the GPU's memory")
        .gpu_memory_utilization = kHighUtilization;
  }
  return changes;
}

std::string flag_for_context(const Explanation& explanation, const EngineOptions& options) {
  const int context = explanation.plan.memory.max_model_len;
  auto best = static_cast<int>(context * kWorthwhileGain);
  // With offloaded experts the context is a choice, and no flag would lengthen it.
  if (options.max_model_len || explanation.plan.memory.cached_experts > 0 ||
      best >= explanation.needs.max_positions)
    return {};
  std::string advice;
  for (const FlagChange& change : changes_for_room(explanation, options)) {
    const std::optional<MemoryPlan> memory = plan_again(explanation, change.options);
    if (!memory || memory->max_model_len <= best) continue;
    best = memory->max_model_len;
    advice =
        format_text("{} would give a context of {} tokens; {}", change.flag, best, change.price);
  }
  return advice;
}

// The unlocks that cost the least accuracy come first.
std::string flag_for_speed(const Explanation& explanation) {
  const Unlock* earliest = nullptr;
  for (const Unlock& unlock : explanation.unlocks) {
    if (explanation.needs.operations[unlock.operation].drafts) continue;
    if (earliest == nullptr ||
        (unlock.flag == earliest->flag && unlock.min_tokens < earliest->min_tokens)) {
      earliest = &unlock;
    }
  }
  if (earliest == nullptr) return {};
  return format_text("{} would run faster kernels from {} a step; {}", earliest->flag,
                     rows_text(earliest->min_tokens), earliest->accuracy_cost);
}

}  // namespace

std::string best_flag(const Explanation& explanation, const EngineOptions& options) {
  if (!explanation.plan.memory.refusal.empty()) return {};
  const std::string advice = flag_for_context(explanation, options);
  return advice.empty() ? flag_for_speed(explanation) : advice;
}

}  // namespace nybble::cli
