// The operator's say over generating requests: whether the engine takes them, and within what.
#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/engine.h"
#include "server/logprob_budget.h"
#include "server/metrics.h"
#include "server/reply_writer.h"

namespace nybble::server {

struct AdmissionOptions {
  int max_unfinished = 4096;  // choices that wait or run
  size_t max_queued_tokens = std::numeric_limits<size_t>::max();
  size_t max_logprob_bytes = size_t{1} << 30;  // of all requests; one may hold half
  std::optional<int> max_new_tokens;           // cuts every output
  std::optional<double> stall_seconds;         // unset takes longest_step_seconds()
};

// A step that takes longer has hung.
double longest_step_seconds(const EngineInfo& info);

// Every method may be called from any thread.
class Admission {
 public:
  Admission(Engine& engine, const Metrics& metrics, const AdmissionOptions& options)
      : engine_(engine),
        metrics_(metrics),
        options_(options),
        logprobs_(options.max_logprob_bytes) {}

  // Throws a 503 if the engine has failed or makes no progress.
  void check_health() const;
  // Starts all of the choices, or throws and starts none.
  std::unique_ptr<Reply> admit(GenerationJob generation, const Wake& wake);
  // Held for the requests in progress.
  size_t logprob_bytes() const { return logprobs_.used(); }

 private:
  void check_room(int choices) const;

  Engine& engine_;
  const Metrics& metrics_;
  const AdmissionOptions options_;
  LogprobBudget logprobs_;
  std::mutex mutex_;  // held from the check for room until the room is taken
};

// Submits the choices, or throws if their log-probabilities do not fit `budget`. Destroying the
// reply cancels those that have not finished.
std::unique_ptr<Reply> start_generation(Engine& engine, const Metrics& metrics,
                                        LogprobBudget& budget, GenerationJob generation, Wake wake);

}  // namespace nybble::server
