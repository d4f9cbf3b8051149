// Filters on anything that a loop can walk.
#include <algorithm>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace nybble::jinja {
namespace {

constexpr size_t kByNameOnly = SIZE_MAX;

Value generator(Items items) { return {std::move(items), Type::kGenerator}; }

// The keys in a path such as "function.name" or "parts.0". None is the empty path.
Items keys_of(const Value& path) {
  if (!path.is_string()) return Items(path.is_none() ? 0 : 1, path);
  Items keys;
  for (const std::string_view key : split(path.text(), ".", -1, Ends::kLeft)) {
    const bool is_index = !key.empty() && key.find_first_not_of("0123456789") == key.npos;
    keys.push_back(is_index ? apply_filter("int", key, {}) : key);
  }
  return keys;
}

Value follow(Value item, const Value& path, const Value& fallback = Value::none()) {
  for (const Value& step : keys_of(path)) {
    item = get_item(item, step);
    if (item.is_undefined() && !fallback.is_none()) item = fallback;
  }
  return item;
}

// Items paired with what they compare by, as (key, item). The arguments `case_sensitive` and
// `attribute` are at `position` and the one after it.
Entries with_keys(Self self, Args args, size_t position) {
  const bool case_sensitive = args.get(position, "case_sensitive").is_true();
  const Value path = args.get(position + 1, "attribute");
  Entries keyed;
  for (const Value& item : self.iterate()) {
    const Value key = follow(item, path);
    keyed.emplace_back(key.is_string() && !case_sensitive ? to_lower(key.text()) : key, item);
  }
  return keyed;
}

Value sort(Self self, Args args) {
  const bool reverse = args.get(0, "reverse").is_true();
  Entries keyed = with_keys(self, args, 1);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const auto& a, const auto& b) {
    return a.first != b.first && (reverse ? is_less(b.first, a.first) : is_less(a.first, b.first));
  });
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return items;
}

Value items_filter(Self self, Args /*args*/) {
  if (self.is_undefined()) return generator({});
  if (!self.is_dict()) self.fail_expected("a dict");
  return generator(get_attribute(self, "items").object().call({}).items());
}

Value dictsort(Self self, Args args) {
  if (!self.is_dict()) self.fail_expected("a dict");
  const std::string by = args.get(1, "by", "key").text();
  if (by != "key" && by != "value") fail("dictsort sorts by key or value, not by '{}'", by);
  return sort(items_filter(self, {}),
              {{args.get(2, "reverse"), args.get(0, "case_sensitive"), by == "key" ? 0 : 1}});
}

template <bool largest>
Value extreme(Self self, Args args) {
  const Entries keyed = with_keys(self, args, 0);
  const auto best = std::min_element(keyed.begin(), keyed.end(), [](const auto& a, const auto& b) {
    return largest ? is_less(b.first, a.first) : is_less(a.first, b.first);
  });
  return best != keyed.end() ? best->second : Value();
}

Value unique(Self self, Args args) {
  Entries seen;
  Items items;
  for (const auto& [key, item] : with_keys(self, args, 0)) {
    set_entry(seen, key, {});
    if (seen.size() > items.size()) items.push_back(item);
  }
  return generator(std::move(items));
}

Value first(Self self, Args /*args*/) {
  const Items items = self.iterate(1);
  return items.empty() ? Value() : items.front();
}

Value last(Self self, Args /*args*/) {
  if (self.length() == 0) return {};
  return self.is_string() || self.is_indexable_list() ? get_item(self, -1) : self.iterate().back();
}

Value reverse(Self self, Args /*args*/) {
  if (self.is_string()) return get_slice(self, Value::none(), Value::none(), -1);
  Items items = self.iterate();
  std::reverse(items.begin(), items.end());
  return {std::move(items), self.type() == Type::kGenerator ? Type::kList : Type::kGenerator};
}

Value join(Self self, Args args) {
  const Value separator = to_string_value(args.get(0, "d", ""));
  const Value path = args.get(1, "attribute");
  const Items items = self.iterate();
  MarkedText result;
  for (const Value& item : items) {
    if (&item != items.data()) append(result, separator.marked());
    append(result, to_string_value(follow(item, path)).marked());
  }
  return result;
}

Value sum(Self self, Args args) {
  const Value path = args.get(0, "attribute");
  Value total = args.get(1, "start", 0);
  for (const Value& item : self.iterate()) total = add(total, follow(item, path));
  return total;
}

Value batch(Self self, Args args) {
  const int64_t size = to_index(args.required(0, "linecount"));
  if (size < 1) fail("a batch cannot hold {} items", size);
  const Value filler = args.get(1, "fill_with");
  const Value source = generator(self.iterate());
  Items batches;
  for (Items next; !(next = source.iterate(size)).empty();) {
    if (!filler.is_none()) {
      check_item_count(size);
      next.resize(size, filler);
    }
    batches.emplace_back(std::move(next));
  }
  return generator(std::move(batches));
}

Value map(Self self, Args args) {
  thread_local int depth = 0;  // map('map', 'map', ...) recurses without the evaluator.
  const DepthGuard guard(depth, kMaxSyntaxDepth);
  const Value* path = args.positional.empty() ? args.find(kByNameOnly, "attribute") : nullptr;
  const Arguments rest = args.after(1);
  Items items = self.is_true() ? self.iterate() : Items();
  for (Value& item : items) {
    item = path != nullptr ? follow(item, *path, args.get(kByNameOnly, "default"))
                           : apply_filter(args.required(0, "filter").text(), item, rest);
  }
  return generator(std::move(items));
}

// select, reject, selectattr and rejectattr.
template <bool keep, bool by_attribute>
Value pick(Self self, Args args) {
  const Value path = by_attribute ? args.required(0, "attribute") : Value::none();
  const Value* test = args.find(by_attribute ? 1 : 0, "");
  const Arguments rest = args.after(by_attribute ? 2 : 1);
  Items items = self.is_true() ? self.iterate() : Items();
  std::erase_if(items, [&](const Value& item) {
    const Value subject = follow(item, path);
    return keep != (test != nullptr ? apply_test(test->text(), subject, rest) : subject.is_true());
  });
  return generator(std::move(items));
}

Value length(Self self, Args /*args*/) { return self.length(); }

}  // namespace

const BuiltinTable& list_filters() {
  static const BuiltinTable filters = {
      {"batch", batch},
      {"count", length},
      {"dictsort", dictsort},
      {"first", first},
      {"items", items_filter},
      {"join", join},
      {"last", last},
      {"length", length},
      {"list", [](Self self, Args) -> Value { return self.iterate(); }},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", pick<false, false>},
      {"rejectattr", pick<false, true>},
      {"reverse", reverse},
      {"select", pick<true, false>},
      {"selectattr", pick<true, true>},
      {"sort", sort},
      {"sum", sum},
      {"unique", unique},
  };
  return filters;
}

}  // namespace nybble::jinja
