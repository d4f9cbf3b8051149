// Runs steps on one device. It queues a step without waiting for the one before, because the device
// keeps what a step needs from the last: docs/dev/worker.md has the protocol.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "device/backend.h"
#include "engine/speculation/drafter.h"
#include "engine/worker/image_encoder.h"
#include "engine/worker/step_buffers.h"
#include "engine/worker/step_plan.h"
#include "engine/worker/step_timer.h"
#include "graph/executable.h"

namespace nybble {

enum class Ticket : uint64_t {};

// Valid until the next submit but one.
struct StepResults {
  std::span<const AcceptResult> accepted;  // for each span; set if it sampled
  std::span<const SampleResult> samples;   // for each row of logits
  const ExpertCounts* experts = nullptr;   // since the start, if they are offloaded
};

class Worker {
 public:
  // `drafter` and `encoder` may be null. All of these outlive the worker.
  Worker(Backend& backend, Executable& model, const CacheStorage& cache, const Drafter* drafter,
         const ImageEncoder* encoder, const Limits& limits, const StepBuffers& buffers);

  // Runs each kernel at these token counts, and captures the graphs. Ranks exchange nothing yet.
  void warm_up(std::span<const int> token_counts);
  // After that, with all ranks at once: checks the graphs. Nothing allocates device memory later.
  void finish_warm_up();

  // Queues a step, with at most one other in flight. If it has masks, it stops after the logits.
  Ticket submit(const StepPlan& plan);
  // Queues the rest of such a step, before the next is submitted: [num_masks, mask_words(vocab)].
  void submit_masks(std::span<const uint32_t> masks);
  // Queues the commits and the copies of a plan that has no spans.
  void settle(const StepPlan& plan) { prepare(plan, std::nullopt); }
  // Returns when only the head, sampling and drafts are left of the last step. After a graph, it
  // returns sooner if those are too short to hide the next step's launch.
  void wait_for_decoder();
  // Waits for a step. Steps are collected in order.
  StepResults collect(Ticket ticket);

  bool is_asynchronous() const { return backend_.is_asynchronous(); }
  // Whether the step replays a graph, so that submitting it takes next to no time.
  bool has_graph_for(const StepPlan& plan) const { return graph_for(plan) != graphs_.end(); }
  int num_graphs() const { return graphs_.empty() ? 0 : std::ssize(limits_.graph_sizes); }

 private:
  struct GraphKey {
    bool verifies;
    int num_tokens;
    auto operator<=>(const GraphKey&) const = default;
  };
  using Graphs = std::map<GraphKey, std::unique_ptr<CapturedGraph>>;

  // Where a step's results arrive.
  struct Download {
    DeviceMemory memory;
    std::unique_ptr<Event> done;
    StepResults results;
  };

  // The last step, on the device.
  struct Prepared {
    Step step;
    PrepareArgs args;
    int num_logits;
    Drafting drafting;
  };

  Graphs::const_iterator graph_for(const StepPlan& plan) const;
  void upload(const PenaltyTable& table);
  // Makes the plan's changes, and expands it into a step of that many tokens, if it has a graph.
  void prepare(const StepPlan& plan, std::optional<int> graph_tokens);
  Step describe(const StepPlan& plan, const PrepareArgs& args) const;
  void compute_logits(int first);
  void finish();

  // In warm_up.cpp.
  void set_warming_up(bool on);
  void run_prompts(int num_tokens);
  void run_drafts(std::span<const int> token_counts);
  bool capture(GraphKey key);
  std::vector<SampleResult> decode_trial(int num_seqs);
  void check_graphs();
  // StepPlan::data, with blocks numbered as each group's layers see them.
  const std::vector<int32_t>& with_device_blocks(const StepPlan& plan);

  Backend& backend_;
  Executable& model_;
  const CacheStorage& cache_;
  const Drafter* drafter_;
  const ImageEncoder* encoder_;
  Limits limits_;
  StepBuffers buffers_;
  Graphs graphs_;
  Executable::Blocks blocks_ = Executable::Blocks::all;
  std::vector<std::byte> packed_;  // a plan, for upload
  std::vector<int32_t> split_data_;
  Prepared last_{};
  MidStepSnapshot snapshot_;
  std::unique_ptr<Event> decoder_done_;
  bool replayed_ = false;  // the last step
  StepTimer timer_;
  std::array<Download, 2> downloads_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace nybble
