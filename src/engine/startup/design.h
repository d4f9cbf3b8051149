// A model as an engine could run it, with speculative decoding and without, and the choice between
// the two. The engine, `nybble explain` and `nybble tune` all come through here.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "engine/options.h"
#include "engine/startup/memory_plan.h"
#include "models/decoder.h"
#include "models/mtp.h"

namespace nybble {

struct ModelDesign {
  Blueprint blueprint;
  Decoder decoder;
  std::optional<Mtp> mtp;
};

class ModelDesigns {
 public:
  // Reads no weight. Throws if the options ask for a drafter that the checkpoint lacks.
  ModelDesigns(const std::filesystem::path& folder, const EngineOptions& options);

  // Gives up a drafter that nobody asked for, if the device has no room or no kernel for it.
  void fit_to(const SelectionRules& rules, const MemorySupply& supply);
  // The same for another reason. False if it was asked for, or there is none.
  bool give_up_default(const std::string& reason);

  const ModelDesign& chosen() const { return speculative_ ? *speculative_ : plain_; }
  Checkpoint& checkpoint() const { return *checkpoint_; }
  // Never `automatic`.
  Speculation method() const;
  // What was chosen and why, as a sentence for the log.
  std::string summary() const;

 private:
  void describe_speculation();

  EngineOptions options_;
  std::unique_ptr<Checkpoint> checkpoint_;
  ModelDesign plain_;
  std::optional<ModelDesign> speculative_;
  std::string why_off_;
};

}  // namespace nybble
