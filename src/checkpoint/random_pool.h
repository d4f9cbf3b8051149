// Any amount of random elements for the price of a few megabytes, which are mapped over and over.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/files.h"

namespace nybble {

class RandomPool {
 public:
  // The pool draws evenly from `samples`, of which there are kSamples. It repeats after `period`
  // times 64 KiB; a prime keeps that out of step with the rows of a matrix.
  static constexpr size_t kSamples = 4096;
  RandomPool(std::vector<uint16_t> samples, size_t period);

  // `size` bytes that start at a place chosen by `seed`. Safe to call from several threads.
  std::shared_ptr<const uint8_t> take(size_t size, uint64_t seed);

 private:
  void fill();
  std::shared_ptr<const uint8_t> map_repeatedly(size_t size) const;

  std::vector<uint16_t> samples_;
  size_t period_bytes_;
  std::once_flag filled_;
  std::unique_ptr<File> memory_;
  std::shared_ptr<const uint8_t> shared_window_;
};

}  // namespace nybble
