#include "engine/startup/rank_plans.h"

#include <algorithm>
#include <bit>
#include <set>

#include "engine/ranks/rank_devices.h"
#include "engine/ranks/rank_group.h"
#include "engine/startup/resident_model.h"

namespace nybble {
namespace {

// `plan` was made for another rank.
MemoryPlan count_own_bytes(MemoryPlan plan, const ModelNeeds& needs,
                           std::span<const Selection> selections, const DeviceInfo& device,
                           size_t driver_bytes) {
  Arena on_device;
  Arena on_host;
  const DeviceBuffers buffers(on_device, on_host, needs, selections,
                              form_cache_groups(needs.caches), plan, device);
  const size_t graphs = plan.bytes.graphs;
  plan.bytes = on_device.taken();
  plan.bytes.graphs = graphs;
  plan.bytes.driver = driver_bytes;
  plan.on_host = on_host.taken();
  return plan;
}

void expect_same_groups(std::span<const ModelNeeds* const> ranks) {
  const CacheLayout first = form_cache_groups(ranks.front()->caches);
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    if (std::ranges::equal(first.groups, form_cache_groups(ranks[rank]->caches).groups, {},
                           &CacheGroup::window, &CacheGroup::window))
      continue;
    fail(
        "the KV heads fall so unevenly on {} ranks that rank {} needs other cache groups than rank "
        "0; use a --tensor-parallel-size that divides them",
        ranks.size(), rank);
  }
}

}  // namespace

RankSpecs::RankSpecs(const ModelSpec& first, int count) : first_(first) {
  for (int rank = 1; rank < count; ++rank)
    others_.push_back(std::make_unique<ModelSpec>(first, rank));
}

std::vector<const ModelNeeds*> RankSpecs::needs() const {
  std::vector<const ModelNeeds*> all = {&first_.needs()};
  for (const std::unique_ptr<ModelSpec>& other : others_) all.push_back(&other->needs());
  return all;
}

SelectionRules rank_rules(const EngineOptions& options, std::span<Backend* const> ranks,
                          bool has_library) {
  SelectionRules rules = selection_rules(options, *ranks.front());
  rules.device.memory_bytes /= ranks_per_device(ranks);
  if (!has_library && rules.built) rules.built->erase(std::string(kLibraryKernel));
  return rules;
}

std::vector<size_t> free_bytes_of(std::span<Backend* const> ranks) {
  std::vector<size_t> free(ranks.size());
  for (size_t rank = ranks.size(); rank-- > 0;) {
    ranks[rank]->bind_thread();
    free[rank] = ranks[rank]->free_bytes();
  }
  return free;
}

MemorySupply rank_supply(std::span<Backend* const> ranks, std::span<const size_t> free_at_start) {
  const std::vector<size_t> free = free_bytes_of(ranks);
  const size_t poorest = std::ranges::min_element(free) - free.begin();
  MemorySupply supply =
      measured_supply(ranks[poorest]->device(), free_at_start[poorest], free[poorest]);
  const size_t sharers = ranks_per_device(ranks);
  supply.free_bytes /= sharers;
  supply.driver_bytes /= sharers;
  if (supply.host_bytes != SIZE_MAX) supply.host_bytes /= ranks.size();
  return supply;
}

// The limits are searched for one rank, as a rule the first, which has the largest shares. If they
// overfill another, the search moves there, and if that does not settle it, it holds bytes back.
std::vector<Plan> make_plans(std::span<const ModelNeeds* const> ranks, const SelectionRules& rules,
                             MemorySupply supply, const EngineOptions& options) {
  std::vector<Plan> plans = {make_plan(*ranks.front(), rules, supply, options)};
  if (ranks.size() == 1) return plans;
  expect_same_groups(ranks);
  for (const ModelNeeds* needs : ranks.subspan(1)) plans.push_back({select_kernels(*needs, rules)});

  const size_t driver_bytes = supply.driver_bytes;
  MemoryPlan common = plans.front().memory;
  for (std::set<size_t> searched = {0};;) {
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      plans[rank].memory =
          count_own_bytes(common, *ranks[rank], plans[rank].selections, rules.device, driver_bytes);
    }
    const auto total = [](const Plan& plan) { return plan.memory.bytes.total(); };
    const size_t fullest = std::ranges::max_element(plans, {}, total) - plans.begin();
    if (!common.refusal.empty() || total(plans[fullest]) <= common.budget_bytes) return plans;
    if (!searched.insert(fullest).second) {
      const size_t excess = total(plans[fullest]) - common.budget_bytes;
      supply.driver_bytes += excess;
      supply.free_bytes -= std::min(excess, supply.free_bytes);
    }
    common = plan_memory(*ranks[fullest], plans[fullest].selections, rules.device, supply,
                         memory_request(options));
  }
}

std::string spare_gpus_text(int gpus, const EngineOptions& options) {
  const int ranks = static_cast<int>(std::bit_floor<unsigned>(std::min(gpus, kMaxRanks)));
  if (ranks <= rank_count(options)) return {};
  return format_text(
      ". This machine has {} GPUs, and --tensor-parallel-size {} shares the model among {}", gpus,
      ranks, ranks == gpus ? "them" : std::to_string(ranks));
}

}  // namespace nybble
