// Where every byte of device memory goes, and the batch and context sizes that fit.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/arena.h"
#include "graph/limits.h"
#include "graph/selector.h"

namespace nybble {

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;
// A card with less than this has defaults for one person, and gives all that it can to the context.
inline constexpr size_t kRoomyCardBytes = 40 * kGiB;
// That is an agent's turn and a side request at once, or a few more where the context allows.
inline constexpr int kFewestOwnSequences = 2;
inline constexpr int kOwnSequences = 4;
// Defaults give up concurrency and step size before they give a context shorter than this.
inline constexpr int kWantedContext = 8192;
inline constexpr double kDefaultUtilization = 0.92;

// The user's sizing flags. Unset values take a default that fits.
struct MemoryRequest {
  std::optional<int> max_model_len;
  std::optional<int> max_num_seqs;
  std::optional<int> max_num_batched_tokens;
  double utilization = kDefaultUtilization;
  std::optional<size_t> kv_cache_bytes;  // replaces `utilization`
  bool graphs = true;
  bool prefix_caching = false;
  std::optional<size_t> offloaded_bytes;  // these two as in EngineOptions
  bool embedding_on_host = false;
};

struct MemorySupply {
  size_t free_bytes = 0;
  size_t driver_bytes = 0;       // already taken for this process: context, modules and stacks
  size_t host_bytes = SIZE_MAX;  // that a plan may pin
};

// From what was free when the device was opened and what is free now that its kernels have run.
MemorySupply measured_supply(const DeviceInfo& device, size_t free_at_start, size_t free_now);
// Of a device that is not present, and that nothing else uses.
MemorySupply idle_supply(const DeviceInfo& device);

struct MemoryPlan : Limits {
  MemoryRegions bytes;
  MemoryRegions on_host;  // with the embedding, snapshots and the encoder cache in their likes
  size_t host_budget_bytes = SIZE_MAX;
  size_t budget_bytes = 0;
  size_t available_bytes = 0;  // what the budget could be at most
  size_t margin_bytes = 0;     // of the free memory, which the budget leaves to others
  int context_blocks = 0;      // the KV blocks that one sequence needs to reach max_model_len
  size_t cache_tokens = 0;
  // Empty when the plan fits. Otherwise the numbers, and flag values that would fit.
  std::string refusal;

  bool holds_context() const { return kv_blocks >= context_blocks; }
  // The host's other parts can do with memory that is not pinned, or not even resident.
  bool fits_host() const { return on_host.experts == 0 || on_host.arena() <= host_budget_bytes; }
  bool fits() const { return bytes.total() <= budget_bytes && holds_context() && fits_host(); }
};

// Throws only if a flag's value is out of range.
MemoryPlan plan_memory(const ModelNeeds& needs, std::span<const Selection> selections,
                       const DeviceInfo& device, const MemorySupply& supply,
                       const MemoryRequest& request);

// The two halves of that.
struct MemoryInputs {
  ModelNeeds needs;
  std::span<const Selection> selections;
  const DeviceInfo& device;
  MemorySupply supply;
  MemoryRequest request;

  // A GPU with memory of its own.
  bool is_discrete() const { return device.kind != DeviceKind::cpu && !device.unified; }
  // A card counts as small, too, if the engine is to use no more of it than a small one has.
  bool is_small() const {
    const double share =
        request.kv_cache_bytes ? 1 : std::min(request.utilization / kDefaultUtilization, 1.0);
    return is_discrete() && share * static_cast<double>(device.memory_bytes) < kRoomyCardBytes;
  }
};
// The plan that fits, or else the smallest one that the flags allow.
MemoryPlan search_plan(const MemoryInputs& inputs);
// What that chooses among: the best limits for one placement of the parts that can move.
struct HostPlacement {
  int image_tokens = 0;
  bool tower = false;
  bool embedding = false;
  int cached_experts = 0;
};
MemoryPlan plan_limits(const MemoryInputs& inputs, const HostPlacement& placement);
// Why that one does not fit, and what would.
std::string refusal_text(const MemoryInputs& inputs, const MemoryPlan& plan);

// The largest value in [low, high] that passes, if passing only gets harder as values grow.
template <class Test>
std::optional<int> largest_passing(int low, int high, const Test& passes) {
  if (low > high || !passes(low)) return std::nullopt;
  while (low < high) {
    const int middle = low + (high - low + 1) / 2;
    if (passes(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Token counts that between them launch every chosen kernel.
std::vector<int> warm_up_token_counts(const ModelNeeds& needs,
                                      std::span<const Selection> selections,
                                      const DeviceInfo& device, const MemoryPlan& plan);
// The same for the tower, in an image's tokens.
std::vector<int> warm_up_image_tokens(const ModelNeeds& needs,
                                      std::span<const Selection> selections,
                                      const DeviceInfo& device, const MemoryPlan& plan);

// These add up to the total.
std::vector<std::pair<std::string_view, size_t>> named_regions(const MemoryRegions& bytes);
// Such as "17.3 GiB".
std::string size_text(size_t bytes);
// Such as "weights 17.3 GiB, workspace 512 MiB, ...".
std::string regions_text(const MemoryRegions& bytes);
// Such as "2 snapshots of the recurrent state, 1 on the device and 1 in host memory (147.8 MiB)".
std::string snapshots_text(const MemoryPlan& plan);
// Such as "20.1 GiB: experts 17.0 GiB, the embedding 970.0 MiB, ...". Empty if it takes none.
std::string host_text(const MemoryPlan& plan);
// These two are sentences, for a plan that offloads experts and for a model with a tower.
std::string experts_text(const ModelNeeds& needs, const MemoryPlan& plan);
std::string images_text(const TowerNeeds& tower, const MemoryPlan& plan);
// Such as "1.00 GiB for the desktop". Empty unless others share the device's memory.
std::string margin_text(const MemoryPlan& plan, const DeviceInfo& device);

}  // namespace nybble
