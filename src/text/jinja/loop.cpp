#include "text/jinja/loop.h"

#include "base/error.h"

namespace nybble::jinja {

bool Loop::has_at_least(size_t count) {
  const Items& items = list_.items();
  while (kept_.size() < count && examined_ < items.size() && filter_) {
    const size_t candidate = examined_++;
    if (filter_(items[candidate])) kept_.push_back(candidate);
  }
  return kept_.size() >= count;
}

size_t Loop::length() {
  has_at_least(SIZE_MAX);
  return kept_.size();
}

std::optional<Value> Loop::next() {
  if (!has_at_least(index_ + 1)) return std::nullopt;
  return item(index_++);
}

void Loop::finish() { filter_ = nullptr; }

std::optional<Value> Loop::attribute(const Value& name) {
  const std::string& key = name.text();
  if (key == "index") return index_;
  if (key == "index0") return index_ - 1;
  if (key == "first") return index_ == 1;
  if (key == "last") return !has_at_least(index_ + 1);
  if (key == "length") return length();
  if (key == "revindex") return length() - index_ + 1;
  if (key == "revindex0") return length() - index_;
  if (key == "previtem" && index_ > 1) return item(index_ - 2);
  if (key == "nextitem" && has_at_least(index_ + 1)) return item(index_);
  if (key == "depth") return 1;
  if (key == "depth0") return 0;
  if (key != "cycle") return std::nullopt;
  return Value::function([turn = index_ - 1](const Arguments& choices) {
    if (choices.positional.empty()) fail("loop.cycle needs values to cycle through");
    return choices.positional[turn % choices.positional.size()];
  });
}

}  // namespace nybble::jinja
