// What a template can call. Each kind lives in the file of its name.
#pragma once

#include <map>
#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace nybble::jinja {

using Self = const Value&;  // the value to the left of a filter, a test or a method
using Args = const Arguments&;
using BuiltinTable = std::map<std::string_view, Value (*)(Self self, Args args)>;

const BuiltinTable& scalar_filters();
const BuiltinTable& list_filters();

// Both throw Error for a name that they do not know.
Value apply_filter(std::string_view name, const Value& self, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& self, const Arguments& arguments);

// The method bound to `self`. As in jinja2's sandbox, one that would change a list or a dict is an
// undefined value.
std::optional<Value> find_method(const Value& self, const Value& name);

// range, dict, raise_exception and strftime_now.
std::optional<Value> find_global(std::string_view name);
Entries to_entries(const Arguments& arguments);  // as dict(...) reads them

// Thrown by raise_exception: the template refuses its input.
struct Refusal {
  std::string message;
};

}  // namespace nybble::jinja
