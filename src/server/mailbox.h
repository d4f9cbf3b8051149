// Where the engine thread leaves a request's updates, unformatted, for its connection to collect.
#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "engine/request.h"
#include "server/api_error.h"
#include "server/http.h"

namespace nybble::server {

// The engine never waits for a client, so one that falls this far behind loses its stream.
inline constexpr size_t kMaxUnreadTokens = size_t{1} << 17;

struct Mail {
  std::vector<std::pair<size_t, Update>> updates;  // each with its choice
  size_t tokens = 0;
  std::optional<ApiError> error;  // comes after the updates, and ends the reply
};

class Mailbox {
 public:
  // `wake` is called when an update finds the box empty.
  explicit Mailbox(Wake wake) : wake_(std::move(wake)) {}

  void put(size_t choice, Update update);
  // After this, updates are dropped and `wake` is not called.
  void close(ApiError reason);
  Mail take();

 private:
  void close_locked(ApiError reason);

  std::mutex mutex_;
  Wake wake_;  // empty once closed
  Mail mail_;
};

}  // namespace nybble::server
