#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>

namespace nybble {

// Shows a download on standard error: a bar on a terminal, else a log line now and then.
// Safe to use from several threads.
class Progress {
 public:
  Progress(std::string label, uint64_t total_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(uint64_t bytes);  // that have just arrived
  void skip(int64_t bytes);      // that were there before; negative for those thrown away

 private:
  using Clock = std::chrono::steady_clock;
  void show() const;

  std::string label_;
  uint64_t total_;
  bool terminal_;
  std::mutex mutex_;
  uint64_t done_ = 0;
  uint64_t received_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

}  // namespace nybble
