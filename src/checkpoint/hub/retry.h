// Trying a request again, as often and as late as huggingface_hub does.
#pragma once

#include <chrono>
#include <string>

#include "checkpoint/hub/http.h"

namespace nybble {

class Retries {
 public:
  // `subject` names what is asked for in the log.
  Retries(const HubSettings& settings, std::string subject)
      : first_pause_(settings.first_pause), subject_(std::move(subject)) {}

  // Waits for twice as long as last time, or for longer if the server asked. Returns false at once
  // if the retries are used up, or the wait would be too long.
  bool wait_after(const TransientError& error);
  void reset() { failures_ = 0; }

 private:
  std::chrono::milliseconds first_pause_;
  std::string subject_;
  int failures_ = 0;
};

}  // namespace nybble
