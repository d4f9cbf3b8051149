// Start-up: everything between a model's name and a device that is ready to run steps.
#pragma once

#include <memory>

#include "device/backend.h"
#include "engine/engine.h"
#include "engine/options.h"
#include "engine/request_context.h"
#include "engine/speculation/speculator.h"
#include "engine/startup/resident_model.h"
#include "engine/worker/worker.h"
#include "text/tokenizer.h"

namespace nybble {

struct LoadedModel {
  EngineInfo info;
  std::shared_ptr<const Tokenizer> tokenizer;
  RequestContext context;
  Limits limits;
  SpeculationSetup speculation;
  TierSetup tiers;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<ResidentModel> resident;
  std::unique_ptr<Drafter> drafter;       // null without speculation
  std::unique_ptr<ImageEncoder> encoder;  // null without images
  std::unique_ptr<Worker> worker;
};

// A null `backend` opens options.device.
LoadedModel load_model(const EngineOptions& options, std::unique_ptr<Backend> backend);

}  // namespace nybble
