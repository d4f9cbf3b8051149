#include "text/schema/numbers.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

namespace nybble::schema {
namespace {

using grammar::Dfa;
using grammar::Texts;

// A double holds every decimal of this many digits, and every integer up to the other.
constexpr int kExactDigits = 15;
constexpr double kLargestExactInteger = 0x1p53;
constexpr uint64_t kLargestModulus = 100'000;

// 0.DIGITS x 10^exponent, where DIGITS begins and ends with no 0. Zero has no digits.
struct Decimal {
  bool negative;
  std::string digits;
  int exponent;
};

Decimal decimal_of(const JsonTree& number) {
  std::string text = number_text(number);
  const bool negative = text.starts_with('-');
  text.erase(0, negative ? 1 : 0);
  const size_t point = std::min(text.find('.'), text.size());
  text.erase(point, 1);
  const size_t first = text.find_first_not_of('0');
  if (first == text.npos) return {};
  return {negative, text.substr(first, text.find_last_not_of('0') + 1 - first),
          static_cast<int>(point) - static_cast<int>(first)};
}

// Those of `numbers` that a Reader accepts. Its `next` is given only well-formed numbers.
template <class Reader>
Texts filtered(const Dfa& numbers, const Reader& reader) {
  using Key = std::pair<uint32_t, typename Reader::State>;
  if (numbers.empty()) return grammar::no_text();
  return grammar::explore(Key{}, [&](const Key& key, const auto& edge) {
    for (const auto& [first, last, target] : numbers.states[key.first].edges) {
      for (char32_t code = first; code <= last; ++code) {
        const auto next = reader.next(key.second, static_cast<char>(code));
        if (next) edge(code, code, Key{target, *next});
      }
    }
    return numbers.accepts(key.first) && reader.accepts(key.second);
  });
}

int sign_of(int value) { return (value > 0 ? 1 : 0) - (value < 0 ? 1 : 0); }

// Compares the place of the first digit with the bound's, and then the digits.
struct Comparison {
  enum class Part : uint8_t { whole, fraction, exponent };
  struct State {
    Part part = Part::whole;
    bool negative = false;
    bool nonzero = false;
    int place = 0;       // the exponent of a Decimal, kept within 1 of the bound's
    size_t matched = 0;  // digits that equal the bound's
    int order = 0;       // of the digits, once one has differed
    int exponent_sign = 1;
    int exponent_digits = 0;
    auto operator<=>(const State&) const = default;
  };

  Decimal bound;
  int sides;

  int near_bound(int place) const {
    return std::clamp(place, bound.exponent - 1, bound.exponent + 1);
  }

  std::optional<State> next(State state, char byte) const {
    if (byte == '.') {
      state.part = Part::fraction;
    } else if (byte == 'e' || byte == 'E') {
      state = {.part = Part::exponent,
               .negative = state.negative,
               .nonzero = true,
               .place = 1,
               .order = digit_order(state)};
    } else if (byte == '-' || byte == '+') {
      if (state.part == Part::whole) state.negative = true;
      if (state.part == Part::exponent && byte == '-') state.exponent_sign = -1;
    } else if (state.part == Part::exponent) {
      if (++state.exponent_digits > 2) return std::nullopt;
      state.place = 1 + (state.place - 1) * 10 + state.exponent_sign * (byte - '0');
      if (state.exponent_digits == 2) state.place = near_bound(state.place);
    } else if (state.nonzero || byte != '0') {
      add_digit(state, byte);
    } else if (state.part == Part::fraction) {
      state.place = std::max(state.place - 1, std::min(bound.exponent - 1, 0));
    }
    return state;
  }

  void add_digit(State& state, char digit) const {
    state.nonzero = true;
    state.place = state.part == Part::whole ? std::min(state.place + 1, bound.exponent + 1)
                                            : near_bound(state.place);
    if (state.order != 0) return;
    const bool within = state.matched < bound.digits.size();
    state.order = sign_of(digit - (within ? bound.digits[state.matched] : '0'));
    state.matched = state.order != 0 ? 0 : state.matched + (within ? 1 : 0);
  }

  int digit_order(const State& state) const {
    if (state.order != 0 || state.part == Part::exponent) return state.order;
    return state.matched < bound.digits.size() ? -1 : 0;
  }

  bool accepts(const State& state) const {
    const int sign = !state.nonzero ? 0 : state.negative ? -1 : 1;
    const int bound_sign = bound.digits.empty() ? 0 : bound.negative ? -1 : 1;
    const int size =
        state.place != bound.exponent ? sign_of(state.place - bound.exponent) : digit_order(state);
    const int order = sign != bound_sign ? sign_of(sign - bound_sign) : sign * size;
    return (sides & (order < 0 ? kBelow : order == 0 ? kEqual : kAbove)) != 0;
  }
};

// The step is modulus x 10^zeros / 10^decimals, where one of the two powers is 1.
struct Division {
  struct State {
    uint64_t remainder = 0;  // of the digits before the pending zeros
    int pending_zeros = 0;
    int decimals = -1;  // digits after the point, or -1 before it
    int digits = 0;     // counted only where a fraction may follow
    bool nonzero = false;
    bool too_fine = false;  // a digit lies beyond the step's last
    auto operator<=>(const State&) const = default;
  };

  uint64_t modulus;
  int zeros;
  int decimals;
  bool wanted;

  std::optional<State> next(State state, char byte) const {
    const bool has_fractions = !wanted || decimals > 0;
    if (byte == '-') return state;
    if (byte == '.' && has_fractions) {
      state.decimals = 0;
      return state;
    }
    if (byte < '0' || byte > '9') return std::nullopt;
    state.nonzero = state.nonzero || byte != '0';
    if (has_fractions && state.nonzero && ++state.digits > kExactDigits) return std::nullopt;
    if (state.decimals >= decimals) {
      if (wanted) return std::nullopt;
      state.too_fine = state.too_fine || byte != '0';
    } else if (byte == '0' && state.pending_zeros < zeros) {
      ++state.pending_zeros;
    } else {
      for (; byte != '0' && state.pending_zeros > 0; --state.pending_zeros) shift(state, '0');
      shift(state, byte);
      if (state.decimals >= 0) ++state.decimals;
    }
    return state;
  }

  void shift(State& state, char digit) const {
    state.remainder = (state.remainder * 10 + (digit - '0')) % modulus;
  }

  bool accepts(State state) const {
    for (int place = std::max(state.decimals, 0); place < decimals; ++place) shift(state, '0');
    const bool divides = state.remainder == 0 && state.pending_zeros == zeros && !state.too_fine;
    return (divides || !state.nonzero) == wanted;
  }
};

}  // namespace

Texts any_number(grammar::Patterns& patterns) {
  return patterns.matching(
      R"(^(?!-[0.]*$)-?((0|[1-9]\d*)(\.\d+)?|[1-9](\.\d+)?[eE][+-]?(\d\d?|[12]\d\d))$)");
}

Texts any_integer(grammar::Patterns& patterns) { return patterns.matching(R"(^(0|-?[1-9]\d*)$)"); }

std::string number_text(const JsonTree& number) {
  if (!number.is_number_float()) return number.dump();
  std::array<char, 400> text{};  // The longest double has 326 characters.
  const double value = number.get<double>() + 0.0;
  return {
      text.data(),
      std::to_chars(text.data(), text.data() + text.size(), value, std::chars_format::fixed).ptr};
}

// A text just beyond an exclusive bound would round to the bound, so the next double takes its
// place.
Texts compared(const Texts& numbers, const JsonTree& bound, int sides) {
  if (sides == (kBelow | kAbove)) {
    return union_of(compared(numbers, bound, kBelow), compared(numbers, bound, kAbove));
  }
  const auto value = bound.get<double>();
  if ((sides & kEqual) != 0 || value == 0 || std::abs(value) >= kLargestExactInteger) {
    return filtered(*numbers, Comparison{decimal_of(bound), sides});
  }
  const double next = std::nextafter(value, sides == kBelow ? -INFINITY : INFINITY);
  return filtered(*numbers, Comparison{decimal_of(next), sides | kEqual});
}

Texts multiples(const Texts& numbers, const JsonTree& step, bool wanted) {
  const Decimal decimal = decimal_of(step);
  if (decimal.digits.size() > kExactDigits || std::stoull(decimal.digits) > kLargestModulus) {
    throw grammar::TooComplex("a multipleOf has too many digits");
  }
  const int scale = decimal.exponent - static_cast<int>(decimal.digits.size());
  return filtered(*numbers, Division{std::stoull(decimal.digits), std::max(scale, 0),
                                     std::max(-scale, 0), wanted});
}

}  // namespace nybble::schema
