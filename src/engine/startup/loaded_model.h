// Start-up: everything between a model's name and a device that is ready to run steps.
#pragma once

#include <memory>

#include "device/backend.h"
#include "engine/engine.h"
#include "engine/options.h"
#include "engine/ranks/rank_devices.h"
#include "engine/ranks/rank_group.h"
#include "engine/ranks/workers.h"
#include "engine/request_context.h"
#include "engine/speculation/speculator.h"
#include "engine/startup/resident_model.h"
#include "engine/worker/worker.h"
#include "text/tokenizer.h"

namespace nybble {

// What the start chose, and the checkpoint that it read.
struct Blueprint;

// What one rank has on its device.
struct LoadedRank {
  std::unique_ptr<ResidentModel> resident;
  std::unique_ptr<Drafter> drafter;       // null without speculation
  std::unique_ptr<ImageEncoder> encoder;  // null without images
  std::unique_ptr<Worker> worker;
};

// All ranks' caches as one, whose blocks and slots have the arrays of each in turn.
struct JoinedCache {
  CacheLayout layout;
  CacheStorage storage;
  std::unique_ptr<Backend> backend;  // null with one rank
};

struct LoadedModel {
  EngineInfo info;
  std::shared_ptr<const Tokenizer> tokenizer;
  RequestContext context;
  Limits limits;
  SpeculationSetup speculation;
  TierSetup tiers;
  std::shared_ptr<const Blueprint> blueprint;  // null unless the model may sleep
  Backends backends;
  std::unique_ptr<RankGroup> group;  // null with one rank
  std::vector<LoadedRank> ranks;
  std::unique_ptr<JoinedCache> cache;
  std::unique_ptr<Workers> workers;

  // For the calls that are not a worker's.
  Backend& backend() const { return cache->backend ? *cache->backend : *backends.front(); }
};

// With no `backends`, it opens options.device.
LoadedModel load_model(const EngineOptions& options, Backends backends = {});

// Frees all that it has on the device. What a stuck rank may be using is left to the end of the
// process.
void free_device(LoadedModel& model);
// The same, and closes the back ends that it can open again.
void put_to_sleep(LoadedModel& model);
// After a failure: whether a device can run nothing more.
bool is_lost(const LoadedModel& model);
// Throws if the weights would not be the same after a reload.
void expect_same_checkpoint(const LoadedModel& model);
// Builds again what `put_to_sleep` freed, by the same plan. If it throws, call that again.
void reload_model(LoadedModel& model);

}  // namespace nybble
