// Engines on several ranks of the CPU.
#pragma once

#include <nlohmann/json.hpp>

#include <fstream>

#include "engine/harness.h"

namespace nybble::testing {

inline nlohmann::json json_at(const std::filesystem::path& path) {
  return nlohmann::json::parse(std::ifstream(path));
}

inline EngineOptions on_ranks(EngineOptions options, int ranks) {
  options.parallel.ranks = ranks;
  options.activation_bits = 16;
  if (!options.kv_format) options.kv_format = kBf16Kv;
  return options;
}

// Its back ends have graphs, and their fresh memory is NaN. `prepare` sees each before the start.
struct WatchedRanks {
  explicit WatchedRanks(const EngineOptions& options,
                        const std::function<void(int rank, WrappedBackend&)>& prepare = {}) {
    std::vector<std::unique_ptr<Backend>> owned;
    for (int rank = 0; rank < options.parallel.ranks; ++rank) {
      auto backend = std::make_unique<WrappedBackend>(/*has_graphs=*/true);
      if (prepare) prepare(rank, *backend);
      backends.push_back(backend.get());
      owned.push_back(std::move(backend));
    }
    engine = std::make_unique<Engine>(options, std::move(owned));
  }

  std::vector<WrappedBackend*> backends;
  std::unique_ptr<Engine> engine;
};

inline std::vector<double> prompt_logprobs(Engine& engine, Request request) {
  request.params.prompt_logprobs = 0;
  std::vector<double> scores;
  for (const TokenLogprobs& entry : run(engine, std::move(request)).prompt_logprobs)
    scores.push_back(entry.chosen.logprob);
  return scores;
}

}  // namespace nybble::testing
