// A checkpoint's model as an engine would run it: its graph, with a drafter and a tower if it is
// to have them. The engine and every command that looks at a model come through here.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "engine/options.h"
#include "engine/startup/drafter_checkpoint.h"
#include "engine/startup/memory_plan.h"
#include "graph/analysis.h"
#include "models/model.h"
#include "models/vision/tower.h"

namespace nybble {

// The folder of options.model, with its weights unless they are dummy ones. A model that cannot be
// served is refused before its weights are downloaded.
std::filesystem::path fetch_model(const EngineOptions& options,
                                  std::vector<std::string> extra_files = {});

class ModelSpec {
 public:
  // Reads no weights, but fetches those of a drafter that has a checkpoint of its own. Throws if
  // the options ask for a drafter that cannot be used.
  ModelSpec(const std::filesystem::path& folder, const EngineOptions& options);
  ModelSpec(std::unique_ptr<Checkpoint> checkpoint, EngineOptions options);
  // Those two give rank 0's share. This gives another's, with the same drafter and tower.
  ModelSpec(const ModelSpec& first, int rank);

  // Gives up a drafter that nobody asked for, if the device has no room or no kernel for it, and
  // a tower that it has no kernel for.
  void fit_to(const SelectionRules& rules, const MemorySupply& supply);
  // The same for another reason. False if it was asked for, or there is none.
  bool give_up_default(const std::string& reason);
  // Reads the small tensors, and throws unless every tensor is used or is left for a known reason.
  std::vector<SkippedTensors> check_tensors() const;

  Checkpoint& checkpoint() const { return *checkpoint_; }
  const ModelInfo& info() const { return model_.info; }
  const Graph& graph() const { return graph_; }
  const Analysis& analysis() const { return analysis_; }
  const ModelNeeds& needs() const { return analysis_.needs; }
  Speculation method() const { return method_; }  // never `automatic`
  const std::optional<Tower>& tower() const { return tower_; }
  // A sentence on why a checkpoint's tower cannot be used. Empty if it can, or if none is wanted.
  const std::string& tower_fault() const { return tower_fault_; }
  // Of a block drafter.
  const BlockLayout& block_layout() const { return drafter_.spec.layout; }
  const std::filesystem::path& drafter_folder() const { return drafter_.folder; }
  int draft_vocab() const { return draft_vocab_; }
  // What was chosen and why, as a sentence for the log.
  std::string summary() const;

 private:
  void record_decoder();
  void record_drafter();
  void record_tower();
  void check_tower_kernels(const SelectionRules& rules);
  void give_up_tower(const Error& error);
  int max_drafts() const;
  Analysis analyze_for(Speculation method) const;

  EngineOptions options_;
  DrafterCheckpoint drafter_;
  std::shared_ptr<Checkpoint> checkpoint_;
  Shard shard_;
  Graph graph_;
  Model model_;
  Analysis analysis_;
  ModelNeeds needs_without_drafts_;
  Speculation method_ = Speculation::none;
  int draft_vocab_ = 0;
  std::string why_off_;
  std::optional<Tower> tower_;
  std::string tower_fault_;
};

}  // namespace nybble
