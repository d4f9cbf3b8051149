// A chat completion's tools, as the prompt shows them.
#pragma once

#include <nlohmann/json.hpp>

#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/json.h"

namespace nybble::server {

inline constexpr size_t kMaxExpandedToolBytes = size_t{64} << 20;

// Checks a tool, and rebuilds it as vLLM does: known keys only, in a fixed order.
Json tool_definition(const Field& tool);

// A deferred tool stays out of the head of the prompt, so that loading it keeps the cached prefix.
bool is_deferred(const Field& tool);

// The definitions at the head of the prompt, or null if the request has no tools.
Json listed_tools(const Field& body);

// The tools that a request and its history define, in a chat completion's form.
class ToolTable {
 public:
  // A new definition of a known name takes its place, and is deferred only if that was.
  void define(Json tool, bool deferred);
  // A withdrawn tool stays defined, and may be offered again.
  void set_offered(const std::string& name, bool offered);
  // For a request whose search for deferred tools is left out, so that nothing could find them.
  void stop_deferring() { defers_ = false; }

  // Null if there is none of that name.
  const Json* find(const std::string& name) const;
  bool is_offered(const std::string& name) const;
  // Those that the model may call now, or null.
  Json offered() const;

  // A short reference can stand for a long definition, or for many tools. Whoever expands one
  // counts the bytes here, and is stopped at kMaxExpandedToolBytes.
  void count_expansion(size_t bytes) const;

 private:
  std::vector<Json> tools_;
  std::map<std::string, size_t> positions_;  // in tools_, by name
  std::set<std::string> withdrawn_;
  bool defers_ = true;
  mutable size_t expanded_ = 0;
};

}  // namespace nybble::server
