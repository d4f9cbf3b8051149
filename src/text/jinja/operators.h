// Python's operators, and Jinja's forgiving attribute and item look-ups.
#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace nybble::jinja {

using BinaryOperator = Value (*)(const Value& left, const Value& right);

// + - * / // % ** ~ == != < <= > >= and `in`. Null for any other symbol.
BinaryOperator find_operator(std::string_view symbol);

Value add(const Value& left, const Value& right);
Value negate(const Value& number);
bool is_less(const Value& left, const Value& right);
bool contains(const Value& container, const Value& item);
Integer truncate_to_integer(const Value& number);

// a.b prefers a method to an item, and a['b'] an item to a method. What is missing is undefined.
Value get_attribute(const Value& object, const Value& name);
Value get_item(const Value& object, const Value& key);
// Bounds that are left out are none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// An integer as a count or a position, saturated far beyond any real size.
int64_t to_index(const Value& value);

}  // namespace nybble::jinja
