// What /metrics reports, under vLLM's names, so that its routers and dashboards work unchanged.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "engine/engine.h"
#include "server/http/server.h"

namespace nybble::server {

// Every method may be called from any thread.
class Metrics {
 public:
  Metrics(const std::string& model_name, const EngineInfo& info, bool prefix_caching);

  // A handler that records a request's updates and passes them to `next`. The request counts as
  // aborted if the handler is destroyed before the last one. It may outlive this object.
  OutputHandler recording(size_t prompt_tokens, std::chrono::steady_clock::time_point arrival,
                          OutputHandler next) const;
  // Of the recorded requests that have had no update yet.
  size_t queued_prompt_tokens() const;
  void count_rejection(const std::string& reason) const;
  // Once for each finished request, whatever the number of its choices.
  void count_longest_choice(size_t tokens) const;

  HttpResponse report(const EngineStats& stats, size_t logprob_bytes) const;

 private:
  struct Series;
  class Record;
  std::shared_ptr<Series> series_;
};

}  // namespace nybble::server
