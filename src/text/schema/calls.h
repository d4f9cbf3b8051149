// The grammar of an answer that holds tool calls.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "text/schema/grammar_builder.h"

namespace nybble::schema {

struct AnswerSchemas {
  std::optional<Part> answer;
  std::map<std::string, Part> tools;
  std::set<std::string> callable;  // if a call to another tool is an error
};

// Adds the whole answer to `builder`. `spec` is an object:
//   format  the name of a CallFormat
//   tools   each tool's name, with its parameters' schema or null if they are free
//   closed  a call to another tool is an error, should the grammar miss it
//   single  the answer ends with its first call
//   text    the model may write anything around its calls, or make none
//   answer  if present, a schema for JSON that may take the calls' place
AnswerSchemas add_calls(const JsonTree& spec, GrammarBuilder& builder);

}  // namespace nybble::schema
