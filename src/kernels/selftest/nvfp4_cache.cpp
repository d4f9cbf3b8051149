#include "kernels/selftest/nvfp4_cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/attention/nvfp4_kv.h"

namespace nybble::conformance {
namespace {

double step_of_byte(int scale) {
  return kNvfp4KvUnit * std::ldexp(1 + scale % 8 / 8.0, scale / 8 - 30);
}

double distance_to_e2m1(double value, double step) {
  double least = HUGE_VAL;
  for (uint8_t code = 0; code < 8; ++code) {
    least = std::min(least, std::abs(std::abs(value) - step * e2m1_to_float(code)));
  }
  return least;
}

// What is wrong with the group of `head` that starts at its element `first`, if anything.
std::string group_fault(const uint8_t* cache, const ExpectedHead& head, size_t first) {
  const std::span values(&head.values[first], kNvfp4Group);
  const double step = step_of_byte(cache[nvfp4_kv::scale_offset(head.first + first)]);
  double largest = 0;
  double squares = 0;
  double slack = 0;
  for (size_t i = first; i < first + kNvfp4Group; ++i) {
    const double value = head.values[i];
    const double got = kNvfp4KvUnit * reference::cached_element(kNvfp4Kv, cache, head.first + i);
    const double error = head.errors[i] + 0x1p-20 * step;
    if (std::abs(got - value) > distance_to_e2m1(value, step) + 2 * error) {
      return format_text(
          "element {} is {:.7g}, which at a scale of {:.4g} is not nearest to {:.7g}",
          head.first + i, got, step, value);
    }
    largest = std::max(largest, std::abs(value));
    squares += (got - value) * (got - value);
    slack += error * error;
  }
  // The scales to beat. At either end of the range, that is the last one.
  for (int scale = 0; scale < 256; ++scale) {
    const double other = step_of_byte(scale);
    if ((largest > 6 * other && scale < 255) || (largest < 4 * other && scale > 0)) continue;
    double others = 0;
    for (const double value : values) others += std::pow(distance_to_e2m1(value, other), 2);
    if (std::sqrt(squares) > std::sqrt(others) * (1 + 0x1p-20) + 2 * std::sqrt(slack)) {
      return format_text("the group at element {} has a scale of {:.4g}, and {:.4g} is better",
                         head.first + first, step, other);
    }
  }
  return {};
}

}  // namespace

void fill_nvfp4(Buffer& cache, size_t first, int count, bool any_scale, Random& random) {
  for (size_t at = first; at < first + count; at += kNvfp4Group) {
    const uint64_t codes = random.bits();
    std::memcpy(&cache.bytes()[nvfp4_kv::word_offset(at)], &codes, sizeof codes);
    cache.bytes()[nvfp4_kv::scale_offset(at)] =
        any_scale ? random.below(256) : 119 + random.below(21);
  }
}

void expect_nvfp4(Buffer& cache, std::vector<ExpectedHead> heads) {
  cache.set_judge([&cache, heads = std::move(heads)](std::span<uint8_t> after, Findings& findings) {
    std::vector<uint8_t> rest(after.begin(), after.end());
    size_t wrong = 0;
    std::string first_fault;
    for (const ExpectedHead& head : heads) {
      for (size_t i = 0; i < head.values.size(); i += kNvfp4Group) {
        const std::string fault = group_fault(after.data(), head, i);
        if (!fault.empty() && wrong++ == 0) first_fault = fault;
        std::fill_n(&rest[nvfp4_kv::word_offset(head.first + i)], kNvfp4Group / 2, kPoison);
        rest[nvfp4_kv::scale_offset(head.first + i)] = kPoison;
      }
    }
    if (wrong > 0) {
      findings.add(format_text("{}: {} groups wrong: {}", cache.name(), wrong, first_fault));
    }
    const auto stray = std::ranges::find_if(rest, [](uint8_t byte) { return byte != kPoison; });
    if (stray != rest.end()) {
      findings.add(
          format_text("{}: byte {} written that must not be", cache.name(), stray - rest.begin()));
    }
  });
}

}  // namespace nybble::conformance
