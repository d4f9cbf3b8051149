#include "checkpoint/hub/retry.h"

#include <algorithm>
#include <thread>

#include "base/log.h"

namespace nybble {
namespace {

constexpr int kMaxRetries = 5;
constexpr int kMaxDoublings = 3;
constexpr std::chrono::minutes kLongestWait{10};  // The Hub counts requests over 5 minutes.

}  // namespace

bool Retries::wait_after(const TransientError& error) {
  if (failures_ == kMaxRetries || error.asked_wait() > kLongestWait) return false;
  const auto pause = std::max<std::chrono::milliseconds>(
      error.asked_wait(), first_pause_ * (1 << std::min(failures_, kMaxDoublings)));
  log_warning("{}: {}; retry {} of {} in {:g} s", subject_, error.what(), ++failures_, kMaxRetries,
              std::chrono::duration<double>(pause).count());
  std::this_thread::sleep_for(pause);
  return true;
}

}  // namespace nybble
