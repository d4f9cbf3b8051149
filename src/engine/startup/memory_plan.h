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
};

struct MemorySupply {
  size_t free_bytes = 0;
  size_t driver_bytes = 0;  // already taken for this process: context, modules and stacks
};

// From what was free when the device was opened and what is free now that its kernels have run.
MemorySupply measured_supply(const DeviceInfo& device, size_t free_at_start, size_t free_now);
// Of a device that is not present, and that nothing else uses.
MemorySupply idle_supply(const DeviceInfo& device);

struct MemoryPlan : Limits {
  MemoryRegions bytes;
  MemoryRegions on_host;  // snapshots as `state`, and the encoder cache as `cache`
  size_t budget_bytes = 0;
  size_t available_bytes = 0;  // what the budget could be at most
  size_t margin_bytes = 0;     // of the free memory, which the budget leaves to others
  int context_blocks = 0;      // the KV blocks that one sequence needs to reach max_model_len
  size_t cache_tokens = 0;
  // Empty when the plan fits. Otherwise the numbers, and flag values that would fit.
  std::string refusal;

  bool holds_context() const { return kv_blocks >= context_blocks; }
  bool fits() const { return bytes.total() <= budget_bytes && holds_context(); }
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
};
// The plan that fits, or else the smallest one that the flags allow.
MemoryPlan search_plan(const MemoryInputs& inputs);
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
// Such as "images have up to 2.1 megapixels, ...". Only for a plan that fits, of a model with a
// tower.
std::string images_text(const TowerNeeds& tower, const MemoryPlan& plan);
// Such as "1.00 GiB for the desktop". Empty unless others share the device's memory.
std::string margin_text(const MemoryPlan& plan, const DeviceInfo& device);

}  // namespace nybble
