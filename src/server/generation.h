// Carries a request's choices through the engine and back to the client, in any API's format.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/answer.h"
#include "server/api_error.h"
#include "server/http.h"
#include "server/logprob_budget.h"
#include "server/metrics.h"

namespace nybble::server {

// One API's way of writing a reply. Calls never overlap.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // An unstreamed reply, from each choice's updates joined into one.
  virtual std::string whole(const std::vector<RequestOutput>& choices) = 0;

  // A streamed one, as server-sent events: any number of `events`, then `closing` or `failure`.
  virtual std::string events(size_t choice, const RequestOutput& update) = 0;
  virtual std::string closing() = 0;
  virtual std::string failure(const ApiError& error) = 0;

  // Between events, when a stream has been silent for a while.
  virtual std::string keep_alive() { return ": keep-alive\n\n"; }

  // `whole` and `events` may return only the start of a long text. Then `rest` gives the further
  // pieces, and the updates stay where they are until the last.
  virtual bool has_rest() const { return false; }
  virtual std::string rest() { return {}; }

  // Of an unstreamed reply that fails.
  virtual ErrorFormat error_format() const { return error_body; }
};

struct GenerationJob {
  std::vector<Request> choices;
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
  AnswerFormat answer;                            // of a chat
  std::chrono::steady_clock::time_point arrival;  // of the request; the API sets it
};

// Submits the choices, or throws if their log-probabilities do not fit `budget`. Destroying the
// reply cancels those that have not finished.
std::unique_ptr<Reply> start_generation(Engine& engine, const Metrics& metrics,
                                        LogprobBudget& budget, GenerationJob generation, Wake wake);

}  // namespace nybble::server
