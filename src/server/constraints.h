// What a request demands of its output: a format, or calls to its tools.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "server/json.h"
#include "server/served_model.h"

namespace nybble::server {

// The request must be read again, by a thread that has the time to compile its grammar.
struct NewGrammar : std::exception {};

struct ToolChoice {
  enum class Mode : uint8_t { none, automatic, required, named };
  Mode mode = Mode::none;
  std::optional<std::set<std::string>> allowed;  // if only some tools may be called
  bool parallel = true;
  ToolStrictness strictness = ToolStrictness::nothing;  // what the mode and the server ask for
  const CallFormat* format = nullptr;                   // null when no calls are looked for
};

// The request's tools must have been checked.
ToolChoice read_tool_choice(const Field& body, const ServedModel& model);

// The request has a grammar for its whole answer, in the place of one of calls.
bool has_own_grammar(const Field& body);

// From response_format, structured_outputs and the tools. Null when the output is free.
std::shared_ptr<const Grammar> read_output_grammar(const Field& body, const ServedModel& model,
                                                   const ToolChoice& choice = {});

}  // namespace nybble::server
