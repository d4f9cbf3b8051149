// A loaded model and the thread that runs it. Every method may be called from any thread.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cache/tiers/tier_setup.h"
#include "checkpoint/generation_defaults.h"
#include "device/backend.h"
#include "engine/options.h"
#include "engine/request.h"
#include "engine/scheduler/time_budget.h"
#include "engine/sleep_order.h"
#include "models/model.h"
#include "ops/moe/fetch.h"

namespace nybble {

// What a step cannot avoid, for comparing a speed with the device's limits.
struct ModelWork {
  size_t weight_bytes_per_step = 0;     // as stored, without the embedding table and routed experts
  size_t state_bytes_per_sequence = 0;  // its size
  size_t kv_bytes_per_token = 0;
  double bf16_flops_per_token = 0;  // prefill's linear layers, by the matrix unit that they use
  double fp8_flops_per_token = 0;
  double fp4_flops_per_token = 0;  // a product for each NVFP4 term of the input
  // For one query token and one token that it attends to. FP8 products count half.
  double attention_flops_per_pair = 0;
  // The parts of that, and of kv_bytes_per_token, of layers whose queries see only so many tokens:
  // in a window, or by sparse attention.
  struct Limited {
    int tokens;
    double flops_per_pair;
    double bytes_per_token;
  };
  std::vector<Limited> limited_attention;
  size_t routed_expert_bytes = 0;  // a step reads those that its tokens choose
  RouteShape route;
};

struct EngineInfo {
  DeviceInfo device;
  ModelInfo model;
  GenerationDefaults generation_defaults;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  size_t kv_cache_tokens = 0;
  size_t resident_weight_bytes = 0;  // on the device
  size_t stored_weight_bytes = 0;    // the same tensors in the checkpoint
  std::vector<std::pair<std::string_view, size_t>> memory_regions;  // the plan's, on the device
  ModelWork work;
  TimeBudget time_budget;
  Speculation speculation = Speculation::none;
  int max_drafts = 0;
  std::filesystem::path prefix_folder;  // of the disk tier, if there is one
};

// Of the drafts that were verified.
struct DraftCounts {
  int64_t rounds = 0;  // one for each sequence that had any in a step
  int64_t drafted = 0;
  int64_t accepted = 0;
  std::array<int64_t, kMaxDrafts> accepted_at{};  // by their place in a round
};

// The tokens that steps computed, without drafts that were rejected.
struct StepSizes {
  int64_t tokens = 0;
  std::array<int64_t, 32> up_to_power{};  // [i] counts steps of over 2^(i-1) tokens, up to 2^i
};

// As of the last step. Pages and slots that only the prefix cache holds count as unused.
struct EngineStats {
  int running = 0;
  int waiting = 0;
  int pages = 0;
  int used_pages = 0;
  int state_slots = 0;
  int used_state_slots = 0;
  int64_t preemptions = 0;
  double stalled_seconds = 0;  // how long the step in progress has taken; 0 when idle
  DraftCounts drafts;
  StepSizes steps;
  ExpertCounts experts;  // that are offloaded, in steps too small to stream them
  TierStats tiers;
  std::optional<int> sleep_level;  // while it is asleep
};

// For measurements: steps try every draft, whether or not that pays.
struct FixedDrafts {
  bool whole_vocabulary = false;
};

using RequestId = uint64_t;

// Runs on the engine thread, so it must be quick and must not throw.
using OutputHandler = std::function<void(RequestOutput)>;

class Engine {
 public:
  // Returns when the engine is ready, having logged its plan.
  explicit Engine(const EngineOptions& options);
  // The same on the caller's back end, in place of options.device. Sleep leaves that open.
  Engine(const EngineOptions& options, std::unique_ptr<Backend> backend);
  // Ends unfinished requests with an error, and saves the prefix cache if it has a disk tier.
  ~Engine();

  const EngineInfo& info() const;

  // Throws an Error that names the field if `request` cannot be served.
  void validate(const Request& request) const;
  // Validates and queues. Throws if the engine is not healthy. Requests that name one `sibling`
  // share their turns with it, as the choices of one API request do.
  RequestId submit(Request request, OutputHandler on_output, std::optional<RequestId> sibling = {});
  // Frees the request's resources, with no last update. One that is on its way may still arrive.
  void cancel(RequestId id);

  // Applies from the next step on. With none, the depth of drafts adapts again.
  void fix_drafts(std::optional<FixedDrafts> fixed);

  // These queue an order, and throw an Error unless the options allow sleep. Orders are carried out
  // one at a time. A wake that fails for want of memory may be tried again.
  void sleep(const SleepOrder& order, OrderHandler on_done);
  void wake_up(const WakeOrder& order, OrderHandler on_done);
  // Whether sleep may turn away a request that has just been submitted.
  bool is_away() const;

  int unfinished_requests() const;
  EngineStats stats() const;
  // False once the device has failed.
  bool healthy() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace nybble
