// Carries a request's choices through the engine and back to the client, in any API's format.
#pragma once

#include <memory>

#include "server/logprob_budget.h"
#include "server/metrics.h"
#include "server/reply_writer.h"

namespace nybble::server {

// Submits the choices, or throws if their log-probabilities do not fit `budget`. Destroying the
// reply cancels those that have not finished.
std::unique_ptr<Reply> start_generation(Engine& engine, const Metrics& metrics,
                                        LogprobBudget& budget, GenerationJob generation, Wake wake);

}  // namespace nybble::server
