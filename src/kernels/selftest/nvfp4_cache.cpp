#include "kernels/selftest/nvfp4_cache.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "ops/attention/key_steering.h"

namespace nybble::conformance {
namespace {

double step_of_byte(int scale) {
  return kNvfp4KvUnit * std::ldexp(1 + scale % 8 / 8.0, scale / 8 - 30);
}

// The numbers on either side of a value that codes give at a scale. Past the last, both are that.
struct Neighbors {
  double nearest;
  double other;

  Neighbors(double value, double step) {
    uint8_t above = 1;
    while (above < 7 && step * e2m1_to_float(above) < std::abs(value)) ++above;
    other = std::copysign(step * e2m1_to_float(above), value);
    nearest = std::abs(value) > std::abs(other)
                  ? other
                  : std::copysign(step * e2m1_to_float(above - 1), value);
    if (std::abs(other - value) < std::abs(nearest - value)) std::swap(nearest, other);
  }
};

double squared_error(std::span<const double> values, double step) {
  double sum = 0;
  for (const double value : values) sum += std::pow(Neighbors(value, step).nearest - value, 2);
  return sum;
}

// A head as a kernel left it.
struct WrittenHead {
  const ExpectedHead& exact;
  std::vector<double> values;
  std::vector<double> steps;  // of each element

  WrittenHead(const uint8_t* cache, const ExpectedHead& exact) : exact(exact) {
    for (size_t at = exact.first; at < exact.first + exact.values.size(); ++at) {
      values.push_back(kNvfp4KvUnit * reference::cached_element(kNvfp4Kv, cache, at));
      steps.push_back(step_of_byte(cache[nvfp4_kv::scale_offset(at)]));
    }
  }

  double error(size_t i) const { return exact.errors[i] + 0x1p-20 * steps[i]; }
  int moves() const {
    return exact.queries.empty() ? 0 : nvfp4_kv::steering_moves(static_cast<int>(values.size()));
  }
};

std::string element_fault(const WrittenHead& head) {
  int moved = 0;
  for (size_t i = 0; i < head.values.size(); ++i) {
    const double value = head.exact.values[i];
    const double distance = std::abs(head.values[i] - value) - 2 * head.error(i);
    if (distance <= std::abs(Neighbors(value, head.steps[i]).nearest - value)) continue;
    const auto is_reached = [&](double shift) {
      return head.values[i] == Neighbors(value + shift, head.steps[i]).other;
    };
    if (++moved > head.moves() ||
        !(is_reached(0) || is_reached(head.error(i)) || is_reached(-head.error(i)))) {
      return format_text(
          "element {} is {:.7g}, which at a scale of {:.4g} is not nearest to {:.7g}",
          head.exact.first + i, head.values[i], head.steps[i], value);
    }
  }
  return {};
}

std::string scale_fault(const WrittenHead& head) {
  for (size_t first = 0; first < head.values.size(); first += kNvfp4Group) {
    const std::span values(&head.exact.values[first], kNvfp4Group);
    double largest = 0;
    double slack = 0;
    for (size_t i = 0; i < kNvfp4Group; ++i) {
      largest = std::max(largest, std::abs(values[i]));
      slack += std::pow(head.error(first + i), 2);
    }
    const double error = std::sqrt(squared_error(values, head.steps[first])) - 2 * std::sqrt(slack);
    // The scales to beat. At either end of the range, that is the last one.
    for (int scale = 0; scale < 256; ++scale) {
      const double step = step_of_byte(scale);
      if ((largest > 6 * step && scale < 255) || (largest < 4 * step && scale > 0)) continue;
      if (error > std::sqrt(squared_error(values, step)) * (1 + 0x1p-20)) {
        return format_text("the group at element {} has a scale of {:.4g}, and {:.4g} is better",
                           head.exact.first + first, head.steps[first], step);
      }
    }
  }
  return {};
}

// The cost of key_steering.h, for one rounding of a key.
struct SteeringCost {
  const ExpectedHead& key;
  double weight = 0;
  double squares = 0;
  std::vector<double> products;

  SteeringCost(const ExpectedHead& key, const std::vector<double>& rounded)
      : key(key), products(key.queries.size()) {
    for (size_t i = 0; i < rounded.size(); ++i) {
      change(i, key.values[i], rounded[i]);
      for (const std::vector<double>& query : key.queries) weight += query[i] * query[i];
    }
    weight = static_cast<double>(rounded.size()) / weight;
  }

  void change(size_t i, double from, double to) {
    squares += std::pow(to - key.values[i], 2) - std::pow(from - key.values[i], 2);
    for (size_t head = 0; head < products.size(); ++head) {
      products[head] += key.queries[head][i] * (to - from);
    }
  }
  double total() const {
    double sum = squares;
    for (const double product : products) sum += weight * product * product;
    return sum;
  }
};

// A near tie may send a kernel down another path. So it must gain only half of what exact steering
// does, less a tenth of the squared error. Returns by how much it falls short of that.
double steering_shortfall(const WrittenHead& head) {
  std::vector<double> rounded;
  std::vector<double> others;
  for (size_t i = 0; i < head.values.size(); ++i) {
    const Neighbors neighbors(head.exact.values[i], head.steps[i]);
    rounded.push_back(neighbors.nearest);
    others.push_back(neighbors.other);
  }
  SteeringCost cost(head.exact, rounded);
  const double unsteered = cost.total();
  const double slack = cost.squares / 10;
  for (int turn = 0; turn < head.moves(); ++turn) {
    std::vector<double> totals;
    for (size_t i = 0; i < rounded.size(); ++i) {
      cost.change(i, rounded[i], others[i]);
      totals.push_back(cost.total());
      cost.change(i, others[i], rounded[i]);
    }
    const size_t best = std::ranges::min_element(totals) - totals.begin();
    if (totals[best] >= cost.total()) break;
    cost.change(best, rounded[best], others[best]);
    std::swap(rounded[best], others[best]);
  }
  return SteeringCost(head.exact, head.values).total() - (unsteered + cost.total()) / 2 - slack;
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
    double shortfall = 0;
    for (const ExpectedHead& head : heads) {
      const WrittenHead written(after.data(), head);
      std::string fault = element_fault(written);
      if (fault.empty()) fault = scale_fault(written);
      if (!fault.empty() && wrong++ == 0) first_fault = fault;
      if (!head.queries.empty()) shortfall += steering_shortfall(written);
      for (size_t i = 0; i < head.values.size(); i += kNvfp4Group) {
        std::fill_n(&rest[nvfp4_kv::word_offset(head.first + i)], kNvfp4Group / 2, kPoison);
        rest[nvfp4_kv::scale_offset(head.first + i)] = kPoison;
      }
    }
    if (wrong > 0) {
      findings.add(format_text("{}: {} heads wrong: {}", cache.name(), wrong, first_fault));
    }
    if (shortfall > 0)
      findings.add(cache.name() + ": the error is not steered away from the queries");
    const auto stray = std::ranges::find_if(rest, [](uint8_t byte) { return byte != kPoison; });
    if (stray != rest.end()) {
      findings.add(
          format_text("{}: byte {} written that must not be", cache.name(), stray - rest.begin()));
    }
  });
}

}  // namespace nybble::conformance
