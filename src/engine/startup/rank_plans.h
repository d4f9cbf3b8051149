// Plans for the ranks of one model. Each has its own kernels and bytes, and all have the same
// limits.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"

namespace nybble {

// The specs of `count` ranks, from rank 0's once that has settled on its drafter and its tower.
class RankSpecs {
 public:
  RankSpecs(const ModelSpec& first, int count);

  const ModelSpec& operator[](size_t rank) const { return rank == 0 ? first_ : *others_[rank - 1]; }
  std::vector<const ModelNeeds*> needs() const;

 private:
  const ModelSpec& first_;
  std::vector<std::unique_ptr<ModelSpec>> others_;
};

// For ranks on these back ends, which may share a device's memory.
SelectionRules rank_rules(const EngineOptions& options, std::span<Backend* const> ranks,
                          bool has_library);
// The free bytes of each one's device.
std::vector<size_t> free_bytes_of(std::span<Backend* const> ranks);
// What the poorest of them has.
MemorySupply rank_supply(std::span<Backend* const> ranks, std::span<const size_t> free_at_start);

// As make_plan. Throws if their caches could not share one scheduler.
std::vector<Plan> make_plans(std::span<const ModelNeeds* const> ranks, const SelectionRules& rules,
                             MemorySupply supply, const EngineOptions& options);

// A sentence to follow a refusal for want of memory, if the machine has GPUs to spare. Or empty.
std::string spare_gpus_text(int gpus, const EngineOptions& options);

}  // namespace nybble
