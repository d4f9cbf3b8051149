// The operator's say over generating requests: whether the engine takes them, and within what.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/engine.h"
#include "ops/sampling/sampling.h"
#include "server/generation.h"
#include "server/logprob_budget.h"
#include "server/metrics.h"

namespace nybble::server {

struct AdmissionOptions {
  int max_unfinished = 4096;  // choices that wait or run
  size_t max_queued_tokens = std::numeric_limits<size_t>::max();
  int max_logprobs = kMaxTopLogprobs;
  size_t max_logprob_bytes = size_t{1} << 30;  // of all requests; one may hold half
  std::optional<int> max_new_tokens;           // cuts every output
  std::optional<double> stall_seconds;         // unset takes longest_step_seconds()
};

// Throws if `params` asks for more than max_logprobs.
void check_logprobs(const SamplingParams& params, const AdmissionOptions& options);

// A step that takes longer has hung.
double longest_step_seconds(const EngineInfo& info);

// Every method may be called from any thread.
class Admission {
 public:
  // `default_max_tokens` is for a request that gives no limit.
  Admission(Engine& engine, const Metrics& metrics, const AdmissionOptions& options,
            std::optional<int> default_max_tokens = {});

  // Throws a 503 if the engine has failed or makes no progress.
  void check_health() const;
  // Starts all of the choices, or throws and starts none.
  std::unique_ptr<Reply> admit(GenerationJob generation, const Wake& wake);
  // Held for the requests in progress.
  size_t logprob_bytes() const { return logprobs_.used(); }

 private:
  void apply_options(Request& request) const;
  void check_room(int choices) const;

  Engine& engine_;
  const Metrics& metrics_;
  const AdmissionOptions options_;
  const std::optional<int> default_max_tokens_;
  LogprobBudget logprobs_;
  std::mutex mutex_;  // held from the check for room until the room is taken
};

}  // namespace nybble::server
