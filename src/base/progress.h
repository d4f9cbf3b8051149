#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <stop_token>
#include <string>

namespace nybble {

// "21.92 GB"
std::string describe_bytes(double bytes);

// Once `stop` is requested, each Progress that this thread has made since throws from advance().
void stop_progress_on(std::stop_token stop);

// Shows a long task on standard error: a bar on a terminal, else a log line now and then.
// Safe to use from several threads.
class Progress {
 public:
  enum class Unit : uint8_t { bytes, tokens, prompts, cases };

  Progress(std::string label, uint64_t total, Unit unit = Unit::bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(uint64_t amount);  // that has just been done
  void skip(int64_t amount);      // that was done before; negative for what is thrown away

 private:
  using Clock = std::chrono::steady_clock;
  std::string amount_text(double amount) const;
  void show() const;

  std::string label_;
  uint64_t total_;
  Unit unit_;
  bool terminal_;
  std::stop_token stop_;
  std::mutex mutex_;
  uint64_t done_ = 0;
  uint64_t received_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace nybble
