#include <array>
#include <ctime>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/printing.h"

namespace nybble::jinja {
namespace {

Value range(const Arguments& args) {
  const bool has_start = args.positional.size() > 1;
  const Integer start = has_start ? args.positional[0].integer() : 0;
  const Integer stop = args.required(has_start ? 1 : 0, "stop").integer();
  const Integer step = args.get(2, "step", 1).integer();
  if (step == 0) fail("a range cannot have a step of zero");
  Items items;
  for (Integer i = start; step > 0 ? i < stop : i > stop; i += step) {
    if (items.size() == kMaxRangeItems) fail("a range has more than {} items", kMaxRangeItems);
    items.emplace_back(i);
  }
  return {std::move(items), Type::kRange};
}

Value raise_exception(const Arguments& args) {
  throw Refusal{to_text(args.required(0, "message"))};
}

Value strftime_now(const Arguments& args) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  // The added character tells an empty result from one that does not fit.
  const std::string format = " " + args.required(0, "format").text();
  std::array<char, 4096> text{};
  if (std::strftime(text.data(), text.size(), format.c_str(), &local) == 0) {
    fail("strftime_now writes more than {} bytes", text.size());
  }
  return text.data() + 1;
}

}  // namespace

Entries to_entries(const Arguments& arguments) {
  const Value source = arguments.get(0, "", Entries());
  if (source.is_undefined()) source.fail_expected("a dict");
  Entries entries = source.is_dict() ? source.entries() : Entries();
  for (const Value& item : source.is_dict() ? Items() : source.iterate()) {
    const Items pair = item.iterate();
    if (pair.size() != 2) fail("a dict is made from pairs, not from {} values", pair.size());
    set_entry(entries, pair[0], pair[1]);
  }
  for (const auto& [name, value] : arguments.named) set_entry(entries, name, value);
  return entries;
}

std::optional<Value> find_global(std::string_view name) {
  if (name == "range") return Value::function(range);
  if (name == "dict") return Value::function(to_entries);
  if (name == "raise_exception") return Value::function(raise_exception);
  if (name == "strftime_now") return Value::function(strftime_now);
  return std::nullopt;
}

}  // namespace nybble::jinja
