// Start-up: everything between a model's name and a device that is ready to run steps.
#pragma once

#include <memory>

#include "device/backend.h"
#include "engine/engine.h"
#include "engine/options.h"
#include "engine/request_state.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/speculator.h"
#include "engine/worker/executor.h"
#include "text/tokenizer.h"

namespace nybble {

struct LoadedModel {
  EngineInfo info;
  std::shared_ptr<const Tokenizer> tokenizer;
  RequestContext context;
  Limits limits;
  CacheLayout cache_layout;
  std::optional<SpeculationSetup> speculation;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<ResidentModel> resident;
  std::unique_ptr<Executor> executor;
};

// A null `backend` opens options.device.
LoadedModel load_model(const EngineOptions& options, std::unique_ptr<Backend> backend);

}  // namespace nybble
