#include "media/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "media/resize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace nybble::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Writes the weighted sum of `count` lines that follow each other. `bits` is the weights' fraction.
void blend_lines(const uint8_t* lines, size_t line_bytes, const int32_t* weights, int count,
                 int bits, uint8_t* out) {
  const hn::ScalableTag<int32_t> sums;
  const hn::Rebind<uint8_t, decltype(sums)> levels;
  const int32_t half = 1 << (bits - 1);
  size_t at = 0;
  for (; at + hn::Lanes(sums) <= line_bytes; at += hn::Lanes(sums)) {
    auto sum = hn::Set(sums, half);
    for (int line = 0; line < count; ++line) {
      const auto level = hn::PromoteTo(sums, hn::LoadU(levels, lines + line * line_bytes + at));
      sum = hn::MulAdd(level, hn::Set(sums, weights[line]), sum);
    }
    hn::StoreU(hn::DemoteTo(levels, hn::ShiftRightSame(sum, bits)), levels, out + at);
  }
  for (; at < line_bytes; ++at) {
    int32_t sum = half;
    for (int line = 0; line < count; ++line) sum += lines[line * line_bytes + at] * weights[line];
    out[at] = static_cast<uint8_t>(std::clamp(sum >> bits, 0, 255));
  }
}

}  // namespace nybble::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble {
namespace {

HWY_EXPORT(blend_lines);

constexpr int kMaxWeightBits = 22;  // leaves 8 for a level, one for overshoot, and the sign
constexpr size_t kStripRows = 16;

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double radius_of(ResizeFilter filter) { return static_cast<int>(filter) + 1; }

double filter_at(ResizeFilter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == ResizeFilter::bilinear) return 1 - x;
  if (filter == ResizeFilter::lanczos) return sinc(x) * sinc(x / 3);
  // Keys' cubic, with a = -0.5.
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : -0.5 * (((x - 5) * x + 8) * x - 4);
}

// One pass: each new line is a weighted sum of a run of old ones.
class Resampler {
 public:
  Resampler(int from, int to, ResizeFilter filter, ResizeStyle style) {
    const double step = static_cast<double>(from) / to;
    const double stretch = std::max(step, 1.0);
    const double reach = radius_of(filter) * stretch;
    std::vector<double> exact;
    for (int line = 0; line < to; ++line) {
      const double centre = (line + 0.5) * step;
      const int first = std::max(static_cast<int>(std::floor(centre - reach + 0.5)), 0);
      const int end = std::min(static_cast<int>(std::floor(centre + reach + 0.5)), from);
      runs_.push_back({first, end - first});
      double total = 0;
      for (int old = first; old < end; ++old) {
        total += exact.emplace_back(filter_at(filter, (old - centre + 0.5) * (1 / stretch)));
      }
      std::for_each(exact.end() - (end - first), exact.end(), [&](double& each) { each /= total; });
    }
    if (style == ResizeStyle::torchvision) {  // Its weights have 16 bits.
      const double largest = std::ranges::max(exact);
      while (std::lround(std::ldexp(largest, bits_)) > INT16_MAX) --bits_;
    }
    weights_.reserve(exact.size());
    for (const double weight : exact) {
      weights_.push_back(static_cast<int32_t>(std::lround(weight * (1 << bits_))));
    }
  }

  void apply(const uint8_t* lines, size_t line_bytes, uint8_t* out) const {
    const int32_t* weights = weights_.data();
    for (const auto [first, count] : runs_) {
      HWY_DYNAMIC_DISPATCH(blend_lines)
      (lines + first * line_bytes, line_bytes, weights, count, bits_, out);
      weights += count;
      out += line_bytes;
    }
  }

 private:
  struct Run {
    int first;
    int count;
  };

  std::vector<Run> runs_;
  std::vector<int32_t> weights_;  // of one run after the other
  int bits_ = kMaxWeightBits;
};

// Strides are in bytes.
void transpose(const uint8_t* from, size_t from_stride, size_t rows, size_t columns, uint8_t* to,
               size_t to_stride) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column) {
      std::memcpy(to + column * to_stride + row * 3, from + row * from_stride + column * 3, 3);
    }
  }
}

Pixels with_height(const Pixels& image, int height, ResizeFilter filter, ResizeStyle style) {
  Pixels result = blank_pixels({image.size.width, height});
  Resampler(image.size.height, height, filter, style)
      .apply(image.rgb.data(), size_t{3} * image.size.width, result.rgb.data());
  return result;
}

// A strip of rows is turned, so that its columns are lines that fill whole vectors.
Pixels with_width(const Pixels& image, int width, ResizeFilter filter, ResizeStyle style) {
  constexpr size_t kColumnBytes = 3 * kStripRows;
  Pixels result = blank_pixels({width, image.size.height});
  const Resampler resampler(image.size.width, width, filter, style);
  const size_t height = image.size.height;
  const size_t old_row = size_t{3} * image.size.width;
  const size_t new_row = size_t{3} * width;
  std::vector<uint8_t> old_columns(kStripRows * old_row);
  std::vector<uint8_t> new_columns(kStripRows * new_row);
  for (size_t top = 0; top < height; top += kStripRows) {
    const size_t rows = std::min(kStripRows, height - top);
    transpose(&image.rgb[top * old_row], old_row, rows, image.size.width, old_columns.data(),
              kColumnBytes);
    resampler.apply(old_columns.data(), kColumnBytes, new_columns.data());
    transpose(new_columns.data(), kColumnBytes, width, rows, &result.rgb[top * new_row], new_row);
  }
  return result;
}

}  // namespace

Pixels resized(const Pixels& image, ImageSize size, ResizeFilter filter, ResizeStyle style) {
  const int lost_rows = image.size.height - size.height;
  const int lost_columns = image.size.width - size.width;
  if (lost_columns == 0) {
    return lost_rows == 0 ? image : with_height(image, size.height, filter, style);
  }
  if (lost_rows == 0) return with_width(image, size.width, filter, style);
  if (style == ResizeStyle::pillow && lost_rows > std::max(2 * lost_columns, 0)) {
    return with_width(with_height(image, size.height, filter, style), size.width, filter, style);
  }
  return with_height(with_width(image, size.width, filter, style), size.height, filter, style);
}

}  // namespace nybble
#endif
