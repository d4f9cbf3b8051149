// The search behind plan_memory: the sizes that the flags leave open, and the bytes that they take.
#pragma once

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "engine/startup/memory_plan.h"
#include "engine/worker/step_buffers.h"
#include "kernels/catalog/layouts.h"

namespace nybble::memory {

inline constexpr size_t kMiB = size_t{1} << 20;
inline constexpr size_t kGiB = size_t{1} << 30;

// A cache slot is page * kKvBlockTokens + offset in 32 bits, and one page is spare.
inline constexpr size_t kMaxKvBlocks = std::numeric_limits<int32_t>::max() / kKvBlockTokens - 1;

// Left free on a GPU whatever the flags, since the driver allocates in large granules.
inline constexpr size_t kGpuMarginBytes = 256 * kMiB;
// A desktop's needs grow as windows open, and under WSL2 a full card spills to the host unasked.
inline constexpr size_t kDesktopMarginBytes = kGiB;
// A machine with unified memory can hang when that runs out. A small one keeps a seventh.
inline constexpr size_t kUnifiedMarginBytes = 16 * kGiB;
inline constexpr size_t kBytesPerGraph = 2 * kMiB;
inline constexpr size_t kGraphBytesPerLaunch = 8192;
// The RAM belongs to other programs too, so by default the cache and the state each stop here.
inline constexpr size_t kCpuPoolBytes = 2 * kGiB;
// Defaults give up concurrency and step size before they give a context shorter than this.
inline constexpr int kWantedContext = 8192;
inline constexpr int kMinDefaultTokens = 256;
inline constexpr int kEditsPerSequence = 4096;
// Slots for the prefix cache: enough for a conversation's last user message and its end, in host
// memory if the device has no room, and more out of a quarter of the memory that is left.
inline constexpr int kWantedSpareSlots = 2;
inline constexpr int kMaxSpareSlots = 32;
// Pages beyond a context for each sequence serve only the prefix cache. These bound them, so that a
// small model does not take a whole device.
inline constexpr int kCpuCachedContexts = 16;
inline constexpr size_t kGpuCachedPages = (size_t{1} << 22) / kKvBlockTokens;
// More rows than these cost their full arithmetic, so drafts would seldom pay for their log.
inline constexpr int kMaxVerifiedRows = 64;
inline constexpr int kMaxVerifiedRowsOnLargeGpus = 128;

struct Sizes {
  int context;
  int sequences;
  int tokens;
  int spare_slots = 0;
};

inline size_t aligned(size_t bytes) { return round_up(bytes, kBufferAlignment); }

inline size_t buffers_bytes(const std::vector<size_t>& unit_bytes, size_t units) {
  size_t sum = 0;
  for (const size_t bytes : unit_bytes) sum += aligned(bytes * units);
  return sum;
}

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

// The same ladder as the selector's, so that padding seldom moves a batch to another kernel.
inline std::vector<int> graph_sizes(int sequences) {
  std::vector<int> sizes = token_buckets(sequences - 1);
  sizes.push_back(sequences);
  return sizes;
}

struct Planner {
  ModelNeeds needs;
  std::span<const Selection> selections;
  const DeviceInfo& device;
  MemorySupply supply;
  MemoryRequest request;

  bool on_cpu() const { return device.kind == DeviceKind::cpu; }
  bool is_large() const { return !on_cpu() && !device.unified && device.memory_bytes >= 60 * kGiB; }
  // The most that the cache and the state each take by default, where they take the system's RAM.
  size_t pool_limit() const {
    return on_cpu() ? kCpuPoolBytes : device.unified ? device.memory_bytes / 8 : SIZE_MAX;
  }
  size_t page_bytes() const {
    return std::accumulate(needs.cache_bytes_per_page.begin(), needs.cache_bytes_per_page.end(),
                           size_t{0});
  }
  size_t pages_in(size_t bytes) const {
    return page_bytes() == 0 ? kMaxKvBlocks : std::min(bytes / page_bytes(), kMaxKvBlocks);
  }
  // A utilization above the default asks for some of the margin, and 1 for three quarters of it.
  size_t margin() const {
    if (on_cpu()) return 0;
    const size_t usual = device.unified ? std::min(kUnifiedMarginBytes, device.memory_bytes / 7)
                         : device.drives_display ? kDesktopMarginBytes
                                                 : kGpuMarginBytes;
    const double asked =
        std::max(0.0, (request.utilization - kDefaultUtilization) / (1 - kDefaultUtilization));
    const auto kept = static_cast<size_t>(static_cast<double>(usual) * (1 - 0.75 * asked));
    return std::max(kept, kGpuMarginBytes);
  }
  size_t available() const {
    return supply.free_bytes - std::min(margin(), supply.free_bytes) + supply.driver_bytes;
  }
  size_t budget() const {
    if (request.kv_cache_bytes) return available();
    const double share = request.utilization * static_cast<double>(device.memory_bytes);
    return std::min(available(), static_cast<size_t>(share));
  }

  size_t weight_bytes() const {
    size_t sum = buffers_bytes(needs.vector_bytes, 1);
    for (size_t index = 0; index < selections.size(); ++index) {
      const Operation& operation = needs.operations[index];
      if (!operation.owns_weight()) continue;
      const WeightDesc& desc = operation.problem.weight();
      const Layout layout = selections[index].layout;
      sum += operation.count *
             aligned(layout == Layout::none ? desc.stored_bytes() : packed_bytes(layout, desc));
    }
    return sum;
  }

  size_t largest_workspace(const MemoryPlan& plan) const {
    size_t largest = 0;
    for (size_t index = 0; index < selections.size(); ++index) {
      const Operation& operation = needs.operations[index];
      const int limit = plan.token_limit(operation.scope);
      largest = std::max(largest, pack_scratch_bytes(selections[index].layout));
      for (const KernelChoice& choice : selections[index].choices) {
        if (choice.min_tokens > limit) break;
        const int rows = std::min(choice.max_tokens, limit);
        largest =
            std::max(largest, planned_workspace(*choice.kernel, operation, rows, plan, device));
      }
    }
    return aligned(largest);
  }

  size_t graph_bytes(const MemoryPlan& plan) const {
    if (on_cpu()) return 0;
    size_t launches = 0;
    for (const Operation& operation : needs.operations) launches += operation.count;
    // The drafter's few small graphs for each size count as one more.
    return (plan.graph_sizes.size() + plan.verified_sizes.size()) *
           (kBytesPerGraph * (needs.has_drafter() ? 2 : 1) + launches * kGraphBytesPerLaunch);
  }

  void add_speculation(MemoryPlan& plan) const {
    plan.verified_rows =
        std::min({plan.max_num_seqs * (needs.max_drafts + 1), plan.max_num_batched_tokens,
                  is_large() ? kMaxVerifiedRowsOnLargeGpus : kMaxVerifiedRows});
    if (request.graphs) plan.verified_sizes = graph_sizes(plan.verified_rows);
    std::erase(plan.verified_sizes, 1);
  }

  void set_pages(MemoryPlan& plan, size_t pages) const {
    plan.kv_blocks = static_cast<int>(pages);
    plan.bytes.cache = buffers_bytes(needs.cache_bytes_per_page, plan.allocated_kv_blocks());
  }

  // With the cache that the flags demand, or else the least one that holds a full context.
  MemoryPlan lay_out(const Sizes& sizes) const {
    MemoryPlan plan;
    plan.budget_bytes = budget();
    plan.margin_bytes = margin();
    plan.max_model_len = sizes.context;
    plan.max_num_seqs = std::min(sizes.sequences, sizes.tokens);
    plan.max_num_batched_tokens = static_cast<int>(
        std::min<int64_t>(sizes.tokens, int64_t{plan.max_num_seqs} * sizes.context));
    plan.max_edits = needs.vocab + plan.max_num_seqs * std::min(needs.vocab, kEditsPerSequence);
    if (request.graphs) plan.graph_sizes = graph_sizes(plan.max_num_seqs);
    if (needs.max_drafts > 0) add_speculation(plan);
    plan.logit_rows = round_up(plan.max_spans(), kLogitRowMultiple);
    const bool pads = request.graphs && std::cmp_less(plan.graph_sizes.size(), plan.max_num_seqs);
    plan.spare_slots = sizes.spare_slots;
    plan.allocated_slots = plan.max_num_seqs + plan.spare_slots + (pads ? 1 : 0);
    if (saves_state()) plan.host_slots = std::max(0, kWantedSpareSlots - plan.spare_slots);
    plan.host_bytes = buffers_bytes(needs.state_bytes_per_slot, plan.host_slots);

    const size_t rows = plan.max_num_batched_tokens;
    const size_t context_pages = ceil_div(size_t{1} * sizes.context, kKvBlockTokens);
    MemoryRegions& bytes = plan.bytes;
    bytes.weights = weight_bytes();
    bytes.workspace = largest_workspace(plan);
    Arena counter;
    const StepBuffers buffers(counter, plan, needs.vocab);
    bytes.step_buffers = counter.taken().step_buffers +
                         buffers_bytes(needs.activation_bytes_per_row, rows) +
                         buffers_bytes(needs.log_bytes_per_row, size_t{2} * plan.verified_rows);
    bytes.state = buffers_bytes(needs.state_bytes_per_slot, plan.allocated_slots);
    bytes.graphs = graph_bytes(plan);
    bytes.driver = supply.driver_bytes;
    set_pages(plan, request.kv_cache_bytes ? pages_in(*request.kv_cache_bytes) : context_pages);
    return plan;
  }

  static bool holds_context(const MemoryPlan& plan) {
    return std::cmp_greater_equal(plan.cache_tokens(), plan.max_model_len);
  }
  static bool fits(const MemoryPlan& plan) {
    return plan.bytes.total() <= plan.budget_bytes && holds_context(plan);
  }

  // What the state and the cache can share. Only for a plan that fits.
  static size_t pool_room(const MemoryPlan& plan) {
    return plan.budget_bytes - plan.bytes.total() + plan.bytes.state + plan.bytes.cache;
  }

  // The longest default context, whatever else is in memory.
  int context_limit() const {
    size_t pages = kMaxKvBlocks;
    if (request.kv_cache_bytes) {
      pages = pages_in(*request.kv_cache_bytes);
    } else if (on_cpu()) {
      pages = pages_in(kCpuPoolBytes);
    }
    return static_cast<int>(
        std::min<size_t>(std::max<size_t>(pages, 1) * kKvBlockTokens, needs.max_positions));
  }

  std::optional<int> longest_context(Sizes sizes) const {
    const int limit = context_limit();
    const auto context_of = [&](int pages) {
      return static_cast<int>(std::min<int64_t>(int64_t{pages} * kKvBlockTokens, limit));
    };
    const auto pages = largest_passing(1, (limit - 1) / kKvBlockTokens + 1, [&](int count) {
      sizes.context = context_of(count);
      return fits(lay_out(sizes));
    });
    return pages ? std::optional(context_of(*pages)) : std::nullopt;
  }

  // The first sizes that fit, from the roomiest defaults down; failing that, the smallest.
  Sizes batch_sizes() const {
    const bool large = is_large();
    const int most_sequences = on_cpu() ? 16 : large ? 256 : 64;
    const int most_tokens = on_cpu() ? 512 : large ? 8192 : 2048;
    const int least_tokens = request.max_num_seqs.value_or(1);
    const std::vector<int> ladder =
        request.max_num_seqs ? std::vector{*request.max_num_seqs} : token_buckets(most_sequences);
    Sizes sizes{request.max_model_len.value_or(std::min(context_limit(), kWantedContext)), 0,
                request.max_num_batched_tokens.value_or(std::max(most_tokens, least_tokens))};
    for (;; sizes.tokens /= 2) {
      for (auto sequences = ladder.rbegin(); sequences != ladder.rend(); ++sequences) {
        sizes.sequences = *sequences;
        const MemoryPlan plan = lay_out(sizes);
        if (!fits(plan)) continue;
        // Slots are of no use without cache for their sequences, so the state gets half at most.
        const size_t state_limit = std::min(pool_room(plan) / 2, pool_limit());
        if (plan.bytes.state <= state_limit || sizes.sequences == ladder.front()) return sizes;
      }
      if (request.max_num_batched_tokens ||
          sizes.tokens / 2 < std::max(kMinDefaultTokens, least_tokens)) {
        return sizes;
      }
    }
  }

  bool saves_state() const { return request.prefix_caching && !needs.state_bytes_per_slot.empty(); }

  int default_context(Sizes sizes) const {
    const std::optional<int> longest = longest_context(sizes);
    if (!longest) return std::min(context_limit(), kKvBlockTokens);
    if (!saves_state()) return *longest;
    sizes.spare_slots = kWantedSpareSlots;
    return std::max(longest_context(sizes).value_or(0), std::min(*longest, kWantedContext));
  }

  int spare_slots(Sizes sizes) const {
    const MemoryPlan bare = lay_out(sizes);
    if (!saves_state() || !fits(bare)) return 0;
    const size_t left = bare.budget_bytes - bare.bytes.total();
    const size_t share = std::min(left, pool_limit()) / 4;
    return *largest_passing(0, kMaxSpareSlots, [&](int slots) {
      sizes.spare_slots = slots;
      const size_t added = lay_out(sizes).bytes.state - bare.bytes.state;
      return added <= (slots <= kWantedSpareSlots ? left : share);
    });
  }

  size_t useful_pages(size_t context_pages, int sequences) const {
    const size_t for_sequences = context_pages * sequences;
    if (!request.prefix_caching) return for_sequences;
    return std::max(for_sequences, on_cpu() ? context_pages * kCpuCachedContexts : kGpuCachedPages);
  }

  // The plan that fits, or the smallest one that the flags allow.
  MemoryPlan best_plan() const {
    Sizes sizes = batch_sizes();
    if (!request.max_model_len) sizes.context = default_context(sizes);
    sizes.spare_slots = spare_slots(sizes);
    MemoryPlan plan = lay_out(sizes);
    if (fits(plan) && !request.kv_cache_bytes) {
      const size_t rounding = needs.cache_bytes_per_page.size() * kBufferAlignment;
      const size_t left = plan.budget_bytes - plan.bytes.total();
      const size_t least = plan.kv_blocks;
      size_t pages = least + pages_in(left - std::min(left, rounding));
      pages = std::min(pages, std::max(least, pages_in(pool_limit())));
      set_pages(plan, std::min({pages, useful_pages(least, plan.max_num_seqs), kMaxKvBlocks}));
    }
    return plan;
  }
};

// Why `plan`, the best that `planner` found, does not fit, and what would.
std::string refusal_text(const Planner& planner, const MemoryPlan& plan);

}  // namespace nybble::memory
