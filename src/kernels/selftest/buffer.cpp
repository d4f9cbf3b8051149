#include "kernels/selftest/buffer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace nybble::conformance {
namespace {

// The most that rounding to nearest moves a number of at most this size.
double rounding_error(Type type, double size) {
  const double binade = bits_float(float_bits(static_cast<float>(size)) & 0x7F800000);
  if (type == Type::e4m3) return std::max(binade * 0x1p-4, 0x1p-10);
  return binade * (type == Type::bf16 ? 0x1p-8 : 0x1p-24);
}

// Bad elements of one kind. The box round them often names the bug: a tail, one tile, one head.
struct Faults {
  size_t count = 0;
  size_t nans = 0;
  size_t first = 0;
  size_t last = 0;
  size_t left = SIZE_MAX;
  size_t right = 0;

  void add(size_t index, size_t stride, float got) {
    if (count++ == 0) first = index;
    last = index;
    nans += std::isnan(got) ? 1 : 0;
    left = std::min(left, index % stride);
    right = std::max(right, index % stride);
  }

  std::string where(size_t stride) const {
    return format_text("in rows {}..{}, columns {}..{}, first [{}, {}]", first / stride,
                       last / stride, left, right, first / stride, first % stride);
  }
};

}  // namespace

Buffer::Buffer(std::string name, Type type, size_t rows, size_t stride)
    : name_(std::move(name)),
      type_(type),
      width_(type == Type::f32 ? 4 : 1 + (type == Type::bf16 ? 1 : 0)),
      stride_(stride),
      bytes_(rows * stride * width_, kPoison) {}

void Buffer::set(size_t row, size_t column, float value) {
  uint8_t* element = &bytes_[(row * stride_ + column) * width_];
  if (type_ == Type::f32) {
    std::memcpy(element, &value, sizeof value);
  } else if (type_ == Type::bf16) {
    const Bf16 rounded = to_bf16(value);
    std::memcpy(element, &rounded, sizeof rounded);
  } else {
    *element = to_e4m3(value);
  }
}

float Buffer::read(std::span<const uint8_t> bytes, size_t index) const {
  const uint8_t* element = &bytes[index * width_];
  if (type_ == Type::bytes) return *element;
  if (type_ == Type::e4m3) return e4m3_to_float(*element);
  if (type_ == Type::bf16) return to_float(Bf16{static_cast<uint16_t>(*element | element[1] << 8)});
  float value;
  std::memcpy(&value, element, sizeof value);
  return value;
}

void Buffer::set_normal(size_t row, size_t cols, Random& random, float deviation, float mean) {
  for (size_t column = 0; column < cols; ++column) {
    set(row, column, mean + deviation * random.normal());
  }
}

Buffer::Expectation& Buffer::expectation(size_t row, size_t column) {
  if (expectations_.empty()) expectations_.resize(bytes_.size() / width_);
  return expectations_[row * stride_ + column];
}

void Buffer::expect(size_t row, size_t column, double value, double error) {
  if (type_ == Type::e4m3) value = std::clamp<double>(value, -kE4m3Max, kE4m3Max);
  // The expectation itself is kept in FP32, and a device may flush subnormal numbers to zero.
  error += std::abs(value) * 0x1p-23 + 0x1p-120;
  const double tolerance = error + rounding_error(type_, std::abs(value) + error);
  expectation(row, column) = {static_cast<float>(value), static_cast<float>(tolerance)};
}

void Buffer::expect_exactly(size_t row, size_t column, float value) {
  expectation(row, column) = {value, 0};
}

void Buffer::allow_anything(size_t row, size_t column) {
  expectation(row, column) = {0, HUGE_VALF};
}

void Buffer::check(std::span<uint8_t> after, Findings& findings) const {
  if (judge_) return judge_(after, findings);
  if (normalizer_) normalizer_(after);
  if (expectations_.empty() && std::equal(after.begin(), after.end(), bytes_.begin())) return;

  Faults wrong;
  Faults stray;
  size_t outputs = 0;
  for (size_t index = 0; index < bytes_.size() / width_; ++index) {
    const auto [value, tolerance] = expectations_.empty() ? Expectation{} : expectations_[index];
    uint8_t* element = &after[index * width_];
    if (tolerance < 0) {
      if (std::memcmp(element, &bytes_[index * width_], width_) != 0) stray.add(index, stride_, 0);
    } else if (std::isinf(tolerance)) {
      std::memset(element, 0, width_);
    } else {
      ++outputs;
      const float got = read(after, index);
      if (got == value) continue;
      const double error = std::isnan(got) ? HUGE_VAL : std::abs(double{got} - value) / tolerance;
      findings.worst_error = std::max(findings.worst_error, error);
      if (error > 1) wrong.add(index, stride_, got);
    }
  }

  if (wrong.count > 0) {
    const auto [value, tolerance] = expectations_[wrong.first];
    findings.add(format_text(
        "{}: {} of {} wrong ({} NaN) {}: got {:.7g}, expected {:.7g} +- {:.2g}", name_, wrong.count,
        outputs, wrong.nans, wrong.where(stride_), read(after, wrong.first), value, tolerance));
  }
  if (stray.count > 0) {
    findings.add(format_text("{}: {} written that must not be, {}: got {:.7g}, was {:.7g}", name_,
                             stray.count, stray.where(stride_), read(after, stray.first),
                             read(bytes_, stray.first)));
  }
}

}  // namespace nybble::conformance
