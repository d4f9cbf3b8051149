// The plan that `nybble explain` reports.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "engine/startup/advice.h"
#include "engine/startup/planning.h"

namespace nybble::cli {

struct Explanation {
  std::string architecture;
  std::string folder;  // of the checkpoint
  SelectionRules rules;
  MemorySupply supply;
  bool present = true;
  ModelNeeds needs;
  Speculation speculation = Speculation::none;
  std::string speculation_summary;
  Plan plan;  // with several ranks, rank 0's, like the needs
  std::vector<MemoryPlan> ranks;
  size_t host_tier_bytes = 0;  // the most that evicted prefixes take, beside the plan
  std::vector<Unlock> unlocks;
  std::vector<std::string> notes;

  // Tokens a second at a GPU's peak rates, for a plan that fits.
  struct Ceilings {
    double decode;  // of one sequence, on a short context and without drafts
    double prefill;
    int prompt_tokens;
  };
  std::optional<Ceilings> ceilings;

  // A plan may do without a tower, and without fetching experts.
  bool runs(int operation) const {
    return plan.memory.token_limit(needs.operations[operation].scope) > 0;
  }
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

// "first, second, third". fmt::join's header cannot be part of a unity build.
template <class Names>
std::string name_list(const Names& names) {
  std::string list;
  for (const std::string_view name : names) list.append(list.empty() ? "" : ", ") += name;
  return list;
}

// The cards that can be planned for when they are absent.
std::string gpu_list();

// `card_bytes` replaces the memory of a card that is not present.
Explanation explain(const EngineOptions& options, std::optional<size_t> card_bytes = {});
// The same checkpoint and device under other flags. Nothing if it would not run so. It logs no
// warning again.
std::optional<MemoryPlan> plan_again(const Explanation& explanation, EngineOptions options);

// Of the weight, or of the cache. Empty for an operation that has neither.
std::string format_of(const Operation& operation);

// A sentence on the one flag that would help a plan that fits, and on its price. Empty if none
// would.
std::string best_flag(const Explanation& explanation, const EngineOptions& options);

// The answer, in 40 lines at most. `advice` is from best_flag.
void print_summary(const Explanation& explanation, const std::string& advice);

}  // namespace nybble::cli
