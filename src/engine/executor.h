// Runs steps on the device: one upload, the launches or one graph replay, and one download.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "engine/planning.h"
#include "engine/sequence_memory.h"
#include "engine/step_inputs.h"
#include "models/decoder.h"
#include "plan/arena.h"

namespace nybble {

class Executor {
 public:
  // Allocates the arena, reads the weights, warms up the kernels and captures the graphs. Nothing
  // allocates device memory after this.
  Executor(Backend& backend, const Blueprint& blueprint, Decoder decoder, const Plan& plan);

  // Whether `launch` would replay a graph, and so return at once.
  bool has_graph_for(const StepInputs& inputs) const;
  void copy(std::span<const DeviceCopy> copies) const;
  // May pad `inputs`.
  void launch(StepInputs& inputs);
  // Completes the last launch, given the masks that it names, and waits for it. One result for each
  // of its logit rows.
  std::span<const SampleResult> finish(std::span<const uint32_t> masks);

  const ResidentModel& model() const { return model_; }
  int graph_count() const { return static_cast<int>(graphs_.size()); }

 private:
  DeviceStep upload(StepInputs& inputs);
  void run(const DeviceStep& step, Decoder::Blocks blocks) const;
  void choose_tokens(const DeviceStep& step, const uint32_t* masks) const;
  void sample(const DeviceStep& step, int first, int rows, const uint32_t* masks) const;
  void pad(StepInputs& inputs, int rows) const;
  void warm_up(int rows);
  void capture_graphs();

  Backend& backend_;
  MemoryPlan plan_;
  int vocab_;
  DeviceMemory memory_;
  Arena arena_;
  std::byte* device_inputs_;
  uint32_t* device_masks_;
  SampleResult* device_results_;
  float* logits_;
  Decoder decoder_;
  ResidentModel model_;
  std::map<int, std::unique_ptr<Graph>> graphs_;  // by rows
  DeviceStep launched_;
  bool replayed_ = false;
  std::vector<std::byte> image_;
  std::vector<SampleResult> results_;
};

}  // namespace nybble
