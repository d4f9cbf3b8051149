// Runs steps on the device: one upload, the launches or one graph replay, and one download.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "engine/planning.h"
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
  // May pad `inputs`.
  void launch(StepInputs& inputs);
  // Waits for the last launch. One result for each logit row that it was given.
  std::span<const SampleResult> results();

  const ResidentModel& model() const { return model_; }
  int graph_count() const { return static_cast<int>(graphs_.size()); }

 private:
  DeviceStep upload(StepInputs& inputs);
  void run(const DeviceStep& step, Decoder::Blocks blocks) const;
  void pad(StepInputs& inputs, int rows) const;
  void warm_up(int rows);
  void capture_graphs();

  Backend& backend_;
  MemoryPlan plan_;
  int vocab_;
  DeviceMemory memory_;
  Arena arena_;
  std::byte* device_inputs_;
  SampleResult* device_results_;
  float* logits_;
  Decoder decoder_;
  ResidentModel model_;
  std::map<int, std::unique_ptr<Graph>> graphs_;  // by rows
  std::vector<std::byte> image_;
  std::vector<SampleResult> results_;
};

}  // namespace nybble
