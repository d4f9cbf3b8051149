// Runs steps on the device: one upload, the launches or the replays of graphs, and one download.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "cache/cache_storage.h"
#include "device/backend.h"
#include "engine/startup/model_spec.h"
#include "engine/startup/planning.h"
#include "engine/startup/resident_model.h"
#include "engine/worker/step_buffers.h"
#include "engine/worker/step_inputs.h"

namespace nybble {

struct StepResults {
  std::span<const SampleResult> samples;  // one for each logit row
  std::span<const AcceptResult>
      accept_results;  // one for each decoding span; none if nothing speculated
};

class Executor {
 public:
  // Allocates the arena, reads the weights, warms up the kernels and captures and checks the
  // graphs. Nothing allocates device memory after this.
  Executor(Backend& backend, ResidentModel& model, const ModelSpec& spec, const Plan& plan);

  // Whether `launch` would replay a graph, and so return at once.
  bool has_graph_for(const StepInputs& inputs) const;
  // Applies kept rows to the recurrent state.
  void settle(std::span<const VerifiedSpan> sequences);
  void copy(std::span<const CacheCopy> copies) const;
  // May pad `inputs`.
  void launch(StepInputs& inputs);
  // Completes the last launch, given the masks that it names, and waits for it.
  StepResults finish(std::span<const uint32_t> masks);

  int graph_count() const;  // of plain steps

 private:
  // The pieces of a step. A kernel may read a batch's description before the kernels ahead of it
  // have ended, so a piece ends wherever one has written such a description.
  enum class Piece : uint8_t {
    step,         // the decoder, sampling and acceptance
    draft_cache,  // the drafter's cache, for the step's rows
    first_pass,   // the rest of its layer, for the same rows
    short_pick,   // a draft for each sequence, from the short vocabulary
    whole_pick,
    next_pass,  // its whole layer, for those drafts
  };
  using GraphKey = std::tuple<Piece, bool, int>;  // whether the step verifies, and the rows

  int graph_rows(const StepInputs& inputs) const;
  DeviceStep upload(StepInputs& inputs);
  void run(const DeviceStep& step, Executable::Blocks blocks) const;
  void run_head(Stage head, const int32_t* gather, int rows) const;
  void choose_tokens(const DeviceStep& step, const uint32_t* masks) const;
  void sample(const DeviceStep& step, int first, int rows, const uint32_t* masks) const;
  void accept(const DeviceStep& step) const;
  void draft(const DeviceStep& step, Drafting drafting, int sequences);
  void pick(const DeviceStep& step, int sequences, int vocab) const;
  void play(const GraphKey& key, const std::function<void()>& work);
  void pad(StepInputs& inputs, int rows) const;
  void warm_up(int rows);
  bool capture_step(int rows, bool verifies);
  std::vector<SampleResult> decode_trial(int rows);
  void check_graphs();

  Backend& backend_;
  MemoryPlan plan_;
  int vocab_;
  int draft_vocab_;
  bool mtp_;
  StepBuffers buffers_;
  const CacheStorage& cache_;
  Executable& model_;
  std::map<GraphKey, std::unique_ptr<CapturedGraph>> graphs_;
  bool capturing_ = false;

  // Of the last launch.
  DeviceStep launched_;
  Drafting drafting_;
  int sequences_ = 0;
  bool replayed_ = false;
  std::vector<std::byte> image_;
  std::vector<AcceptResult> verdicts_;
  std::vector<SampleResult> results_;
};

}  // namespace nybble
