// Sets of numbers, as the texts that write them.
#pragma once

#include "base/json.h"

#include <cstdint>
#include <string>

#include "text/grammar/patterns.h"

namespace nybble::schema {

// Integers, decimals, and exponents after one digit that is not 0. There is no "-0".
grammar::Texts any_number(grammar::Patterns& patterns);
// With no point and no exponent.
grammar::Texts any_integer(grammar::Patterns& patterns);

// The shortest text that reads back as `number`, with no exponent.
std::string number_text(const JsonTree& number);

// Which side of a bound is wanted. They can be added.
enum Side : uint8_t { kBelow = 1, kEqual = 2, kAbove = 4 };

// Those of `numbers` that lie on the given sides of `bound`, also once a client has rounded them to
// doubles.
grammar::Texts compared(const grammar::Texts& numbers, const JsonTree& bound, int sides);

// Those of `numbers` that are, or are not, multiples of `step` in decimal arithmetic. They have no
// exponent. Throws TooComplex for a step of over five digits.
grammar::Texts multiples(const grammar::Texts& numbers, const JsonTree& step, bool wanted);

}  // namespace nybble::schema
