// The memory that a kernel is given, and what it must hold afterwards.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "kernels/selftest/random.h"

namespace nybble::conformance {

// A NaN in FP32, BF16 and E4M3 alike.
inline constexpr uint8_t kPoison = 0xFF;

enum class Type : uint8_t { f32, bf16, e4m3, bytes };

// What was wrong with one launch.
struct Findings {
  double worst_error = 0;
  std::string detail;

  void add(const std::string& fault) { detail.append(detail.empty() ? "" : "; ").append(fault); }
};

// A matrix that starts as poison. The kernel must leave every element as it is, unless it has an
// expectation.
class Buffer {
 public:
  Buffer(std::string name, Type type, size_t rows, size_t stride);

  const std::string& name() const { return name_; }
  int stride() const { return static_cast<int>(stride_); }
  std::span<uint8_t> bytes() { return bytes_; }
  std::span<const uint8_t> bytes() const { return bytes_; }

  void set(size_t row, size_t column, float value);
  float get(size_t row, size_t column) const { return read(bytes_, row * stride_ + column); }
  void set_normal(size_t row, size_t cols, Random& random, float deviation = 1, float mean = 0);

  // The kernel computes `value` to within `error`, and then rounds it to this buffer's type.
  void expect(size_t row, size_t column, double value, double error);
  void expect_exactly(size_t row, size_t column, float value);
  void allow_anything(size_t row, size_t column);

  // For content that is no matrix of numbers. It takes the place of the expectations.
  using Judge = std::function<void(std::span<uint8_t> after, Findings&)>;
  void set_judge(Judge judge) { judge_ = std::move(judge); }

  // For content that has several right forms. It rewrites them to the one that is expected.
  using Normalizer = std::function<void(std::span<uint8_t> after)>;
  void set_normalizer(Normalizer normalizer) { normalizer_ = std::move(normalizer); }

  // Also zeroes whatever may hold anything, so that two runs can be compared bit for bit.
  void check(std::span<uint8_t> after, Findings& findings) const;

 private:
  struct Expectation {
    float value = 0;
    float tolerance = -1;  // negative: unchanged. Infinite: anything
  };

  Expectation& expectation(size_t row, size_t column);
  float read(std::span<const uint8_t> bytes, size_t index) const;

  std::string name_;
  Type type_;
  size_t width_;  // bytes of an element
  size_t stride_;
  std::vector<uint8_t> bytes_;
  std::vector<Expectation> expectations_;  // empty for an input
  Judge judge_;
  Normalizer normalizer_;
};

}  // namespace nybble::conformance
