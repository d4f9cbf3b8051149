// What a tool's schema says about a value that is written as bare text.
#pragma once

#include "text/schema/references.h"

#include <string>
#include <string_view>
#include <vector>

namespace nybble {

// The names under `properties` in a schema, and in those that it refers to or combines.
std::vector<std::string> declared_properties(const schema::References& schema);

// The JSON types that one property may have.
class ValueType {
 public:
  ValueType(const schema::References& schema, std::string_view property);
  // Allows anything.
  ValueType() = default;

  bool may_be_string() const;
  // True if every value that starts so is a string, to be taken as written.
  bool is_string_from(std::string_view start) const;
  // As JSON, the likeliest first. There are two where only the whole schema can tell whether a
  // string is meant. What fits no allowed type stays a string.
  std::vector<std::string> readings(std::string_view text) const;

 private:
  unsigned kinds_ = ~0U;
  std::vector<std::string> listed_strings_;  // by enum or const
  bool conditional_ = false;                 // its type may depend on other properties
};

}  // namespace nybble
