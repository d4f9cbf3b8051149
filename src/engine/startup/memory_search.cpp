// The search for the limits that the flags leave open.
#include <algorithm>
#include <limits>
#include <utility>

#include "engine/startup/memory_plan.h"
#include "engine/startup/resident_model.h"

namespace nybble {
namespace {

// An entry of slot_mapping is block * kKvBlockTokens + offset in 32 bits, and one block is spare.
constexpr size_t kMaxKvBlocks = std::numeric_limits<int32_t>::max() / kKvBlockTokens - 1;

// Left free on a GPU whatever the flags, since the driver allocates in large granules.
constexpr size_t kGpuMarginBytes = 256 * kMiB;
// A desktop's needs grow as windows open, and under WSL2 a full GPU spills to the host unasked.
constexpr size_t kDesktopMarginBytes = kGiB;
// A machine with unified memory can hang when that runs out. A small one keeps a seventh.
constexpr size_t kUnifiedMarginBytes = 16 * kGiB;
constexpr size_t kBytesPerGraph = 2 * kMiB;
constexpr size_t kGraphBytesPerLaunch = 8192;
// The RAM belongs to other programs too, so by default the cache and the state each stop here.
constexpr size_t kCpuPoolBytes = 2 * kGiB;
constexpr int kMinDefaultTokens = 256;
// Slots for the prefix cache: enough for a conversation's last user message and its end, in host
// memory if the device has no room, and more out of a quarter of the memory that is left.
constexpr int kWantedSpareSlots = 2;
constexpr int kMaxSpareSlots = 32;
// KV blocks beyond a context for each sequence serve only the prefix cache. These bound them, so
// that a small model does not take a whole device.
constexpr int kCpuCachedContexts = 16;
constexpr size_t kGpuCachedTokens = size_t{1} << 22;
// More tokens than these cost their full arithmetic, so drafts would seldom pay for their replay
// buffers.
constexpr int kMaxVerifiedTokens = 64;
constexpr int kMaxVerifiedTokensOnLargeGpus = 128;

// The encoder cache holds at least this many tokens, which is eight such screenshots.
constexpr int kEncoderCacheTokens = 16384;

struct Sizes {
  int context;
  int sequences;
  int tokens;
  int spare_slots = 0;
  int logits_multiple = 2 * kLogitsSliceMultiple;
};

// The selector's buckets, so that padding seldom moves a batch to another kernel.
std::vector<int> graph_sizes(int sequences) {
  std::vector<int> sizes = token_buckets(sequences - 1);
  sizes.push_back(sequences);
  return sizes;
}

struct Planner : MemoryInputs {
  HostPlacement placement;
  CacheLayout layout = form_cache_groups(needs.caches);

  bool on_cpu() const { return device.kind == DeviceKind::cpu; }
  bool is_large() const { return is_discrete() && !is_small() && device.memory_bytes >= 60 * kGiB; }
  // The most that the cache and the state each take by default, where they take the system's RAM.
  size_t pool_limit() const {
    return on_cpu() ? kCpuPoolBytes : device.unified ? device.memory_bytes / 8 : SIZE_MAX;
  }
  int blocks_in(size_t bytes) const {
    return static_cast<int>(
        std::min(bytes / std::max<size_t>(layout.block_bytes(), 1), kMaxKvBlocks));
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

  size_t graph_bytes(const MemoryPlan& plan) const {
    if (on_cpu()) return 0;
    size_t launches = 0;
    for (const Operation& operation : needs.operations) {
      if (!operation.of_tower() && plan.token_limit(operation.scope) > 0)
        launches += operation.launches();
    }
    // The drafter's few small graphs for each size count as one more.
    return (plan.graph_sizes.size() + plan.verified_sizes.size()) *
           (kBytesPerGraph * (needs.has_drafter() ? 2 : 1) + launches * kGraphBytesPerLaunch);
  }

  void add_speculation(MemoryPlan& plan) const {
    plan.max_drafts = needs.max_drafts;
    plan.max_verified_tokens =
        std::min({plan.max_num_seqs * (needs.max_drafts + 1), plan.max_num_batched_tokens,
                  is_large() ? kMaxVerifiedTokensOnLargeGpus : kMaxVerifiedTokens});
    if (request.graphs) plan.verified_sizes = graph_sizes(plan.max_verified_tokens);
    std::erase(plan.verified_sizes, 1);
  }

  // A step may end one image and begin another.
  void add_images(MemoryPlan& plan) const {
    plan.max_image_tokens = placement.image_tokens;
    plan.tower_on_host = placement.tower;
    plan.patches_per_token = needs.tower.patches_per_token;
    plan.encoder_blocks = ceil_div(std::max(plan.tower_tokens() + plan.max_num_batched_tokens,
                                            std::min(kEncoderCacheTokens, plan.max_model_len)),
                                   kKvBlockTokens);
  }

  void count_bytes(MemoryPlan& plan) const {
    Arena on_device;
    Arena on_host;
    const DeviceBuffers buffers(on_device, on_host, needs, selections, layout, plan, device);
    plan.bytes = on_device.taken();
    plan.bytes.graphs = graph_bytes(plan);
    plan.bytes.driver = supply.driver_bytes;
    plan.on_host = on_host.taken();
    plan.cache_tokens = layout.tokens_in(plan.kv_blocks, plan.max_num_batched_tokens);
  }

  // With the cache that the flags demand, or else the least one that holds a full context.
  MemoryPlan lay_out(const Sizes& sizes) const {
    MemoryPlan plan;
    plan.budget_bytes = budget();
    plan.available_bytes = available();
    plan.margin_bytes = margin();
    plan.host_budget_bytes = supply.host_bytes;
    plan.embedding_on_host = placement.embedding;
    plan.cached_experts = placement.cached_experts;
    plan.max_model_len = sizes.context;
    plan.max_num_seqs = std::min(sizes.sequences, sizes.tokens);
    plan.max_num_batched_tokens = static_cast<int>(
        std::min<int64_t>(sizes.tokens, int64_t{plan.max_num_seqs} * sizes.context));
    if (request.graphs) plan.graph_sizes = graph_sizes(plan.max_num_seqs);
    if (needs.max_drafts > 0) add_speculation(plan);
    if (placement.image_tokens > 0) add_images(plan);
    plan.logits_per_slice = round_up(plan.max_spans(), sizes.logits_multiple);
    const bool pads = request.graphs && std::cmp_less(plan.graph_sizes.size(), plan.max_num_seqs);
    plan.spare_slots = sizes.spare_slots;
    plan.allocated_slots = plan.max_num_seqs + plan.spare_slots + (pads ? 1 : 0);
    if (saves_state()) plan.host_slots = std::max(0, kWantedSpareSlots - plan.spare_slots);
    plan.context_blocks = layout.blocks_for(sizes.context, plan.max_num_batched_tokens);
    plan.kv_blocks =
        request.kv_cache_bytes ? blocks_in(*request.kv_cache_bytes) : plan.context_blocks;
    count_bytes(plan);
    return plan;
  }

  // What the state and the cache can share. Only for a plan that fits.
  static size_t pool_room(const MemoryPlan& plan) {
    return plan.budget_bytes - plan.bytes.total() + plan.bytes.state + plan.bytes.cache;
  }

  // The longest default context, whatever else is in memory.
  int context_limit(int step_tokens) const {
    const int blocks =
        blocks_in(request.kv_cache_bytes.value_or(on_cpu() ? kCpuPoolBytes : SIZE_MAX));
    return std::min(std::max(layout.longest_context(blocks, step_tokens), kKvBlockTokens),
                    needs.max_positions);
  }

  std::optional<int> longest_context(Sizes sizes) const {
    const int limit = context_limit(sizes.tokens);
    const auto context_of = [&](int blocks) {
      return static_cast<int>(std::min<int64_t>(int64_t{blocks} * kKvBlockTokens, limit));
    };
    const auto blocks = largest_passing(1, (limit - 1) / kKvBlockTokens + 1, [&](int count) {
      sizes.context = context_of(count);
      return lay_out(sizes).fits();
    });
    return blocks ? std::optional(context_of(*blocks)) : std::nullopt;
  }

  // Halves the step, and then the slice of logits, a row of which can take 1 MB. False when neither
  // can shrink.
  bool shrink(Sizes& sizes) const {
    const int fewest = std::max(kMinDefaultTokens, request.max_num_seqs.value_or(1));
    if (request.max_num_batched_tokens || sizes.tokens / 2 < fewest) {
      return std::exchange(sizes.logits_multiple, kLogitsSliceMultiple) != kLogitsSliceMultiple;
    }
    sizes.tokens /= 2;
    return true;
  }

  // The first sizes that fit, from the roomiest defaults down; failing that, the smallest.
  Sizes batch_sizes() const {
    const bool large = is_large();
    const int max_sequences = on_cpu() ? 16 : large ? 256 : 64;
    const int max_tokens = on_cpu() ? 512 : large ? 8192 : 2048;
    const int min_tokens = request.max_num_seqs.value_or(1);
    const std::vector<int> buckets =
        request.max_num_seqs ? std::vector{*request.max_num_seqs} : token_buckets(max_sequences);
    const int tokens = request.max_num_batched_tokens.value_or(std::max(max_tokens, min_tokens));
    Sizes sizes{request.max_model_len.value_or(std::min(context_limit(tokens), kWantedContext)), 0,
                tokens};
    do {
      for (auto sequences = buckets.rbegin(); sequences != buckets.rend(); ++sequences) {
        sizes.sequences = *sequences;
        const MemoryPlan plan = lay_out(sizes);
        if (!plan.fits()) continue;
        // Slots are of no use without cache for their sequences, so the state gets half at most.
        const size_t state_limit = std::min(pool_room(plan) / 2, pool_limit());
        if (plan.bytes.state <= state_limit || sizes.sequences == buckets.front()) return sizes;
      }
    } while (shrink(sizes));
    return sizes;
  }

  // Lowers the sequences until they cost next to no context. A person's few stay, if a fair context
  // does. Further ones must also be cheap, which with recurrent state they are not.
  Sizes for_one_person(Sizes sizes) const {
    const auto context_with = [&](int sequences) {
      Sizes tried = sizes;
      tried.sequences = sequences;
      return request.max_model_len ? sizes.context : default_context(tried);
    };
    const int fewest = std::min(sizes.sequences, kFewestOwnSequences);
    const int longest = context_with(fewest);
    std::vector<int> buckets = token_buckets(sizes.sequences);
    for (; buckets.back() > fewest; buckets.pop_back()) {
      sizes.sequences = buckets.back();
      const MemoryPlan plan = lay_out(sizes);
      const bool is_cheap =
          sizes.sequences <= kOwnSequences || plan.bytes.state <= pool_room(plan) / 16;
      if (is_cheap && context_with(sizes.sequences) >= longest - longest / 32) return sizes;
    }
    sizes.sequences = fewest;
    return sizes;
  }

  bool saves_state() const { return request.prefix_caching && layout.has_state(); }

  int default_context(Sizes sizes) const {
    const std::optional<int> longest = longest_context(sizes);
    if (!longest) return std::min(context_limit(sizes.tokens), kKvBlockTokens);
    if (!saves_state()) return *longest;
    sizes.spare_slots = kWantedSpareSlots;
    return std::max(longest_context(sizes).value_or(0), std::min(*longest, kWantedContext));
  }

  int spare_slots(Sizes sizes) const {
    const MemoryPlan bare = lay_out(sizes);
    if (!saves_state() || !bare.fits()) return 0;
    const size_t left = bare.budget_bytes - bare.bytes.total();
    const size_t share = std::min(left, pool_limit()) / 4;
    return *largest_passing(0, kMaxSpareSlots, [&](int slots) {
      sizes.spare_slots = slots;
      const size_t added = lay_out(sizes).bytes.state - bare.bytes.state;
      return added <= (slots <= kWantedSpareSlots ? left : share);
    });
  }

  size_t useful_blocks(const MemoryPlan& plan) const {
    const size_t context = plan.context_blocks;
    if (!request.prefix_caching) return context * plan.max_num_seqs;
    return std::max(context * plan.max_num_seqs,
                    on_cpu() ? context * kCpuCachedContexts
                             : kGpuCachedTokens / kKvBlockTokens * layout.groups.size());
  }

  MemoryPlan best_plan() const {
    Sizes sizes = batch_sizes();
    if (is_small() && !request.max_num_seqs && lay_out(sizes).fits()) sizes = for_one_person(sizes);
    if (!request.max_model_len) sizes.context = default_context(sizes);
    sizes.spare_slots = spare_slots(sizes);
    MemoryPlan plan = lay_out(sizes);
    if (!plan.fits() || request.kv_cache_bytes) return plan;

    const size_t rounding = layout.block_arrays.size() * kBufferAlignment;
    const size_t left = plan.budget_bytes - plan.bytes.total();
    const size_t affordable =
        size_t{1} * plan.kv_blocks + blocks_in(left - std::min(left, rounding));
    const size_t allowed = std::max(plan.kv_blocks, blocks_in(pool_limit()));
    plan.kv_blocks = static_cast<int>(std::min({affordable, allowed, useful_blocks(plan)}));
    count_bytes(plan);
    return plan;
  }
};

}  // namespace

MemoryPlan plan_limits(const MemoryInputs& inputs, const HostPlacement& placement) {
  return Planner{inputs, placement}.best_plan();
}

}  // namespace nybble
