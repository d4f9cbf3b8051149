#include "base/progress.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "base/log.h"

namespace nybble {
namespace {

using namespace std::chrono_literals;

constexpr int kBarWidth = 24;

thread_local std::stop_token thread_stop;

}  // namespace

std::string describe_bytes(double bytes) {
  return bytes >= 1e9 ? format_text("{:.2f} GB", bytes / 1e9)
                      : format_text("{:.2f} MB", bytes / 1e6);
}

void stop_progress_on(std::stop_token stop) { thread_stop = std::move(stop); }

Progress::Progress(std::string label, uint64_t total, Unit unit)
    : label_(std::move(label)),
      total_(total),
      unit_(unit),
      terminal_(isatty(STDERR_FILENO) != 0),
      stop_(thread_stop) {
  log_info("{} ({})", label_, amount_text(total_));
}

Progress::~Progress() {
  if (terminal_ && shown_ != start_) std::fputs("\r\x1B[K", stderr);
}

void Progress::advance(uint64_t amount) {
  if (stop_.stop_requested()) fail("{} was interrupted", label_);
  const std::lock_guard lock(mutex_);
  done_ += amount;
  received_ += amount;
  if (Clock::now() - shown_ < (terminal_ ? 100ms : 15s)) return;
  shown_ = Clock::now();
  show();
}

void Progress::skip(int64_t amount) {
  const std::lock_guard lock(mutex_);
  done_ += amount;
}

std::string Progress::amount_text(double amount) const {
  if (unit_ == Unit::tokens) return format_text("{:.0f} tokens", amount);
  if (unit_ == Unit::cases) return format_text("{:.0f} cases", amount);
  if (unit_ == Unit::prompts)
    return format_text("{:.{}f} prompt{}", amount, amount == std::floor(amount) ? 0 : 2,
                       amount == 1 ? "" : "s");
  return describe_bytes(amount);
}

void Progress::show() const {
  const double share = std::min(1.0, static_cast<double>(done_) / std::max<uint64_t>(total_, 1));
  const double speed = received_ / std::chrono::duration<double>(shown_ - start_).count();
  std::string figures = format_text("{:3.0f}% of {}", 100 * share, amount_text(total_));
  if (received_ > 0) {
    const auto seconds = static_cast<int64_t>((1 - share) * total_ / speed);
    figures += format_text(", {}/s, {}:{:02} left", amount_text(speed), seconds / 60, seconds % 60);
  }
  if (terminal_) {
    const std::string bar(static_cast<size_t>(share * kBarWidth), '#');
    std::fputs(format_text("\r[{:<{}}] {}\x1B[K", bar, kBarWidth, figures).c_str(), stderr);
  } else {
    log_info("{}: {}", label_, figures);
  }
}

}  // namespace nybble
