// The tools that a request offers.
#pragma once

#include "base/json.h"

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/literals.h"
#include "text/reply/value_type.h"

namespace nybble {

struct FunctionTool {
  std::string name;
  std::optional<std::string> description;
  Json parameters;  // a JSON Schema, or absent
  std::optional<bool> strict;
  bool deferred = false;  // the prompt shows it only where the conversation loads it
};

struct Argument {
  std::string key;
  std::vector<std::string> readings;  // as ValueType gives them
};

// Cheap to copy.
class ToolSet {
 public:
  // The tools whose calls a grammar holds to their schemas.
  enum class Enforced : uint8_t { none, strict, all };

  explicit ToolSet(const std::vector<FunctionTool>& tools, Enforced enforced = Enforced::none);
  ToolSet();

  std::span<const std::string> names() const;
  bool has(std::string_view tool) const;
  bool is_enforced(std::string_view tool) const;
  std::vector<std::string> parameters(std::string_view tool) const;
  ValueType type_of(std::string_view tool, std::string_view parameter) const;
  // The index of a reading for each argument, such that together they are valid if any are.
  std::vector<size_t> choose_readings(std::string_view tool,
                                      std::span<const Argument> arguments) const;

 private:
  struct Tools;
  std::shared_ptr<const Tools> tools_;
};

}  // namespace nybble
