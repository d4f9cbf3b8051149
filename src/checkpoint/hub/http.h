// HTTP through the system's libcurl, which is loaded only when a request is made.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/settings.h"

namespace nybble {

// The Hub cannot be reached, or will not serve a model. A cached copy may stand in.
class HubError : public Error {
 public:
  using Error::Error;
};

// There was no answer, or one that says to try later.
class TransientError : public HubError {
 public:
  explicit TransientError(const std::string& message, std::chrono::seconds asked_wait = {})
      : HubError(message), asked_wait_(asked_wait) {}

  std::chrono::seconds asked_wait() const { return asked_wait_; }

 private:
  std::chrono::seconds asked_wait_;
};

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name

  std::string header(const std::string& name) const;  // empty if it is absent
};

struct HttpRequest {
  std::string path;  // on the endpoint, already escaped
  uint64_t first_byte = 0;
  // Gets the body of a 200 or 206 answer, piece by piece. Without it the request is a HEAD.
  std::function<void(long status, std::string_view bytes)> receive;
  bool hurried = false;  // gives up after HubSettings::head_seconds of silence
};

// Follows redirects, and sends the token to the endpoint's own origin only. The Hub describes a
// file in the X- headers of the redirect to it, so those are kept, and a HEAD stops at one that
// gives the file's size.
HttpResponse send(const HubSettings& settings, const HttpRequest& request);

// Tries a request again, as often and as late as huggingface_hub does.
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

// Percent-encodes one segment of a path.
std::string url_escape(std::string_view segment);

}  // namespace nybble
