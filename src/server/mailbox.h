// Where the engine thread leaves a request's updates, unformatted, for its connection to collect.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "engine/request.h"
#include "server/http/errors.h"
#include "server/http/server.h"

namespace nybble::server {

// The engine never waits for a client, so one that falls this far behind loses its stream.
inline constexpr size_t kMaxUnreadTokens = size_t{1} << 17;

struct Mail {
  std::deque<std::pair<size_t, RequestOutput>> updates;  // each with its choice
  size_t tokens = 0;
  std::optional<ApiError> error;  // comes after the updates, and ends the reply
};

class Mailbox {
 public:
  // May refuse an update by throwing an ApiError, which closes the box.
  using Screen = std::function<void(const RequestOutput&)>;

  // `wake` is called when an update finds the box empty.
  explicit Mailbox(Wake wake, Screen screen = {})
      : wake_(std::move(wake)), screen_(std::move(screen)) {}

  void put(size_t choice, RequestOutput update);
  // After this, updates are dropped and neither function is called.
  void close(ApiError reason);
  // The same, for a reader that will not come back: it also drops what the box holds.
  void discard();
  Mail take();

 private:
  void close_locked(ApiError reason);

  std::mutex mutex_;
  Wake wake_;  // empty once closed
  Screen screen_;
  Mail mail_;
};

}  // namespace nybble::server
