// The tools of a request to /v1/responses. The model sees each as a function with a name of its
// own.
#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/content.h"
#include "server/json.h"

namespace nybble::server {

struct ResponseTool {
  enum class Kind : uint8_t {
    function,
    custom,  // takes free text, which the model writes as the parameter `input`
    search,  // finds deferred tools, and is run by the client
  };
  std::string name;
  std::string group;  // its namespace, if it has one
  Kind kind = Kind::function;
};
using ResponseTools = std::map<std::string, ResponseTool>;  // by the name that the model sees

// Collects the request's tools, and those that its history brings.
class ResponseToolList {
 public:
  explicit ResponseToolList(Omissions& omissions) : omissions_(omissions) {}

  // A tool or a namespace. One that OpenAI's servers run is left out. Returns the model's names.
  std::vector<std::string> add(const Field& tool, bool deferred);
  // The `tools` of a configuration_update. Returns the names of the tools that it adds.
  std::vector<std::string> update(const Field& change, bool deferred);

  // All that were ever defined, in a chat completion's form.
  const Json& defined() const { return defined_; }
  // Those that the model may call now, or null.
  Json offered() const;
  const std::set<std::string>& removed() const { return removed_; }
  const ResponseTools& forms() const { return forms_; }

 private:
  std::string add_function(const Field& tool, const std::string& group, bool deferred);

  Omissions& omissions_;
  Json defined_;
  ResponseTools forms_;
  std::set<std::string> removed_;
  bool search_is_missing_ = false;
};

// Whether OpenAI's servers run a tool, as they do web search.
bool is_hosted_tool(const Field& tool);

// The model's name for the tool that a call or a reference names.
std::string called_name(const Field& call);

// In a chat completion's form.
Json response_tool_choice(const Field& choice, const ResponseTools& tools);

}  // namespace nybble::server
