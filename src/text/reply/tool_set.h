// The tools that a request offers, and what their schemas say about a value written as bare text.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

// What one parameter's value may be.
class ValueType {
 public:
  // `schema` is a part of `root`, against which references resolve.
  ValueType(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& root);
  // Allows anything.
  ValueType() = default;

  // True if every value that starts so is a string, to be taken as written.
  bool is_string_from(std::string_view start) const;
  // What fits no allowed type stays a string.
  std::string to_json(std::string_view text) const;

 private:
  void add(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& root, int& budget);

  unsigned kinds_ = ~0U;
  std::vector<std::string> listed_strings_;  // by enum or const
};

// Cheap to copy.
class ToolSet {
 public:
  // A list of {"function": {"name", "parameters"}}.
  explicit ToolSet(const nlohmann::ordered_json& tools);
  ToolSet();

  bool has(std::string_view tool) const;
  std::vector<std::string> parameters(std::string_view tool) const;
  ValueType type_of(std::string_view tool, std::string_view parameter) const;

 private:
  struct Schemas;
  std::shared_ptr<const Schemas> schemas_;
};

// As it is written between the quotes of a JSON string. Takes parts of characters.
std::string json_escaped(std::string_view text);

}  // namespace nybble
