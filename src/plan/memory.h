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

#include "plan/needs.h"
#include "plan/selector.h"

namespace nybble {

inline constexpr size_t kBufferAlignment = 256;
// Logits are computed for a multiple of this many rows at a time, which keeps each slice of the
// per-row arrays aligned.
inline constexpr int kLogitRowMultiple = 64;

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

// Bytes. All but `graphs` and `driver` lie in the arena.
struct MemoryRegions {
  size_t weights = 0;
  size_t workspace = 0;
  size_t activations = 0;
  size_t step_inputs = 0;
  size_t masks = 0;
  size_t results = 0;
  size_t logits = 0;
  size_t drafts = 0;  // verdicts, and the inputs and results of the drafter
  size_t log = 0;     // of the rows that steps verify
  size_t state = 0;
  size_t cache = 0;
  size_t graphs = 0;
  size_t driver = 0;

  size_t step_buffers() const {
    return activations + step_inputs + masks + results + logits + drafts + log;
  }
  size_t arena() const { return weights + workspace + step_buffers() + state + cache; }
  size_t total() const { return arena() + graphs + driver; }
  // These add up to the total.
  std::vector<std::pair<std::string_view, size_t>> by_name() const;
};

struct MemoryPlan {
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int logit_rows = 0;  // in one slice
  int max_edits = 0;   // LogitEdits in one step; any one request fits

  // Requests use pages [0, pages) and slots [0, max_num_seqs + spare_slots). The rows that pad a
  // graph's batch use the page and the slot after those.
  int pages = 0;
  int spare_slots = 0;  // for the prefix cache, which also has the slots that no sequence uses
  int allocated_slots = 0;
  int host_slots = 0;  // more for the prefix cache, in host memory and outside the budget
  size_t host_bytes = 0;
  int snapshots() const { return spare_slots + host_slots; }  // while every sequence runs
  int allocated_pages() const { return pages + 1; }
  std::vector<int> graph_sizes;  // ascending, up to max_num_seqs

  // Of a step that verifies drafts, the sequences' own tokens included. 0 without speculation.
  int verified_rows = 0;
  std::vector<int> verified_sizes;  // of its graphs
  int drafting_sequences() const { return std::min(max_num_seqs, verified_rows / 2); }
  int draft_rows() const;  // that many, padded for a graph
  // Each row that a step verifies has logits, a mask and a span of attention.
  int most_spans() const { return std::max(max_num_seqs, verified_rows); }

  MemoryRegions bytes;
  size_t budget_bytes = 0;
  size_t margin_bytes = 0;  // of the free memory, which the budget leaves to others
  // Empty when the plan fits. Otherwise the numbers, and flag values that would fit.
  std::string refusal;

  // The most rows by which an operation of this scope chooses its kernel.
  int row_limit(RowScope scope) const;
  size_t cache_tokens() const { return size_t{kPageTokens} * pages; }
};

// Throws only if a flag's value is out of range.
MemoryPlan plan_memory(const ModelNeeds& needs, std::span<const Selection> selections,
                       const DeviceInfo& device, const MemorySupply& supply,
                       const MemoryRequest& request);

// What `kernel` needs to serve up to `rows` rows of this operation, at the plan's sizes.
size_t planned_workspace(const KernelInfo& kernel, const Operation& operation, int rows,
                         const MemoryPlan& plan, const DeviceInfo& device);

// Row counts that between them launch every chosen kernel.
std::vector<int> warm_up_rows(const ModelNeeds& needs, std::span<const Selection> selections,
                              const DeviceInfo& device, const MemoryPlan& plan);

// The first of the ascending `sizes` that holds `rows`, or else `rows`.
int padded_to(const std::vector<int>& sizes, int rows);

// At most, for a step's inputs before its edits and page tables.
size_t step_arrays_bytes(size_t rows);

inline int logits_stride(int vocab) { return round_up(vocab, kStrideMultiple); }

// Such as "17.3 GiB".
std::string size_text(size_t bytes);
// Such as "weights 17.3 GiB, workspace 512 MiB, ...".
std::string regions_text(const MemoryRegions& bytes);
// Such as "2 snapshots of the recurrent state, 1 on the device and 1 in host memory (147.8 MiB)".
std::string snapshots_text(const MemoryPlan& plan);
// Such as "1.00 GiB for the desktop". Empty unless others share the device's memory.
std::string margin_text(const MemoryPlan& plan, const DeviceInfo& device);

}  // namespace nybble
