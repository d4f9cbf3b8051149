#include "text/reply/tool_set.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "text/schema/validator.h"

namespace nybble {
namespace {

constexpr int kMaxCombinations = 64;

// Moves on to the next combination of readings. After the last, returns to the first, and false.
bool advance(std::vector<size_t>& choices, std::span<const Argument> arguments) {
  for (size_t index = 0; index < choices.size(); ++index) {
    if (++choices[index] < arguments[index].readings.size()) return true;
    choices[index] = 0;
  }
  return false;
}

std::string object_of(std::span<const Argument> arguments, std::span<const size_t> choices) {
  std::string json;
  for (size_t index = 0; index < choices.size(); ++index) {
    const auto& [key, readings] = arguments[index];
    json += format_text("{}\"{}\":{}", index > 0 ? "," : "", json_escaped(key),
                        readings[choices[index]]);
  }
  return "{" + json + "}";
}

}  // namespace

struct ToolSet::Tools {
  struct Tool {
    Tool(const Json& given, bool is_enforced) : parameters(given.tree()), enforced(is_enforced) {}
    Tool(const Tool&) = delete;
    Tool& operator=(const Tool&) = delete;

    JsonTree parameters;  // a copy, since `given` would keep its whole request in memory
    bool enforced;
    schema::References schema{parameters};
  };
  std::map<std::string, Tool, std::less<>> by_name;
  std::vector<std::string> names;

  // One that was not offered has no schema.
  const Tool& named(std::string_view name) const {
    static const Tool unknown({}, false);
    const auto found = by_name.find(name);
    return found == by_name.end() ? unknown : found->second;
  }
};

ToolSet::ToolSet() : ToolSet(std::vector<FunctionTool>()) {}

ToolSet::ToolSet(const std::vector<FunctionTool>& tools, Enforced enforced) {
  Tools all;
  for (const FunctionTool& tool : tools) {
    const bool strict = enforced == Enforced::strict && tool.strict == true;
    all.by_name.try_emplace(all.names.emplace_back(tool.name), tool.parameters,
                            strict || enforced == Enforced::all);
  }
  tools_ = std::make_shared<const Tools>(std::move(all));
}

std::span<const std::string> ToolSet::names() const { return tools_->names; }

bool ToolSet::has(std::string_view tool) const { return tools_->by_name.contains(tool); }

bool ToolSet::is_enforced(std::string_view tool) const { return tools_->named(tool).enforced; }

std::vector<std::string> ToolSet::parameters(std::string_view tool) const {
  return declared_properties(tools_->named(tool).schema);
}

ValueType ToolSet::type_of(std::string_view tool, std::string_view parameter) const {
  return {tools_->named(tool).schema, parameter};
}

std::vector<size_t> ToolSet::choose_readings(std::string_view tool,
                                             std::span<const Argument> arguments) const {
  std::vector<size_t> choices(arguments.size());
  if (!advance(choices, arguments)) return choices;
  try {
    const schema::Validator validator{schema::Document(tools_->named(tool).parameters)};
    std::ranges::fill(choices, 0);
    for (int tries = 0; tries < kMaxCombinations; ++tries) {
      if (!validator.fault(object_of(arguments, choices))) return choices;
      if (!advance(choices, arguments)) break;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a malformed schema decides nothing.
  }
  return std::vector<size_t>(arguments.size());
}

}  // namespace nybble
