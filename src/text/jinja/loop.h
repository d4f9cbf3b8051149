#pragma once

#include <functional>
#include <optional>

#include "text/jinja/value.h"

namespace nybble::jinja {

// The `loop` variable. Items are filtered only as far ahead as the body asks, because the body may
// change what the filter reads.
class Loop : public Object {
 public:
  using Filter = std::function<bool(const Value&)>;

  Loop(Value list, Filter filter) : list_(std::move(list)), filter_(std::move(filter)) {}

  std::optional<Value> next();
  // Drops the filter, which refers to the evaluator's stack.
  void finish();

  const char* type_name() const override { return "a loop"; }
  std::optional<Value> attribute(const Value& name) override;

 private:
  bool has_at_least(size_t count);
  size_t length();
  const Value& item(size_t index) const { return list_.items()[kept_[index]]; }

  Value list_;
  Filter filter_;
  size_t examined_ = 0;
  std::vector<uint32_t> kept_;  // indices into list_
  size_t index_ = 0;            // of the current item, from 1
};

}  // namespace nybble::jinja
