#include "server/history.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"

namespace nybble::server {
namespace {

Json read_function(const Field& function) {
  const Field given = function["arguments"];
  Json arguments = Json::object();
  if (given.is_text() && !given.unused()) {
    arguments = arguments_object(given.required_text());
  } else if (!given.unused()) {
    if (!given.json().is_object()) given.must_be("a JSON object, or a string that holds one");
    arguments = given.json();
  }
  return {{"name", function["name"].required_text()}, {"arguments", std::move(arguments)}};
}

Json read_call(const Field& call) {
  call["id"].text();
  Json read = call.object();
  if (const Field custom = call["custom"]; custom.present()) {
    read.erase("custom");
    read["type"] = "function";
    read["function"] = {{"name", custom["name"].required_text()},
                        {"arguments", {{"input", custom["input"].required_text()}}}};
  } else {
    read["function"] = read_function(call["function"]);
  }
  return read;
}

std::string read_role(const Field& field) {
  std::string role = field.required_text();
  if (role == "developer") return "system";
  if (role == "function") return "tool";
  if (role != "system" && role != "user" && role != "assistant" && role != "tool") {
    field.must_be("system, developer, user, assistant, tool or function");
  }
  return role;
}

// Moves the parts that are reasoning to `reasoning`, and returns the text of the others.
std::string assistant_text(const Field& content, const ContentReader& reader,
                           std::string_view separator, std::string& reasoning) {
  if (!content.is_list()) return reader.text(content, separator);
  std::string text;
  std::string_view gap;
  for (const Field& part : content.items()) {
    const std::string type = part.is_text() ? "" : part["type"].text().value_or("");
    if (type == "thinking") {
      add_paragraph(reasoning, reader.text(part["thinking"], separator));
    } else if (type == "redacted_thinking") {
      reader.omissions().add(type, part);
    } else {
      text += std::exchange(gap, separator);
      text += reader.part(part);
    }
  }
  return text;
}

Json read_message(const Field& message, const ContentReader& reader, std::string_view separator) {
  const std::string role = read_role(message["role"]);
  std::string thinking;
  std::string text = role == "assistant"
                         ? assistant_text(message["content"], reader, separator, thinking)
                         : reader.text(message["content"], separator);
  add_paragraph(text, message["refusal"].text().value_or(""));
  if (const Field audio = message["audio"]; !audio.unused()) {
    add_paragraph(text, reader.omissions().note("audio", audio, "this model reads only text"));
  }
  Json read = {{"role", role}, {"content", std::move(text)}};
  for (const char* name : {"name", "tool_call_id"}) {
    if (const auto value = message[name].text()) read[name] = *value;
  }
  std::optional<std::string> reasoning;
  for (const char* name : {"reasoning_content", "reasoning"}) {
    if (!reasoning || !message[name].unused()) reasoning = message[name].text();
  }
  if (!thinking.empty() && reasoning.value_or("").empty()) reasoning = thinking;
  if (reasoning) read.update({{"reasoning_content", *reasoning}, {"reasoning", *reasoning}});
  // Templates test for the key, so an empty list must leave none.
  for (const Field& call : message["tool_calls"].items()) {
    read["tool_calls"].push_back(read_call(call));
  }
  if (const Field function = message["function_call"]; !function.unused()) {
    read["tool_calls"].push_back({{"type", "function"}, {"function", read_function(function)}});
  }
  return read;
}

std::string id_in(const Json& object, const char* key) {
  const auto id = object.find(key);
  return id != object.end() && id->is_string() ? id->get<std::string>() : "";
}

// Pairs the results of one round: the assistant's turns, and what follows until it speaks again.
class ResultPairer {
 public:
  void add_calls(const Json& turn) {
    if (!turn.contains("tool_calls")) return;
    for (const Json& call : turn["tool_calls"]) {
      const std::string id = id_in(call, "id");
      if (!id.empty()) open_.emplace(id, calls_.size());
      calls_.push_back(call);
    }
  }

  // Appends `round` to `paired`, with the results first.
  void finish(std::vector<Json> round, Json& paired) {
    std::vector<Json> results(calls_.size());
    for (Json& message : round) {
      if (!has_role(message, "tool")) continue;
      const std::string id = id_in(message, "tool_call_id");
      const auto call = open_.lower_bound(id);  // Some clients give every call the same id.
      if (call == open_.end() || call->first != id) continue;
      results[call->second] = std::exchange(message, nullptr);
      open_.erase(call);
    }
    std::vector<Json> rest;
    auto free = results.begin();
    for (Json& message : round) {
      if (message.is_null()) continue;
      if (has_role(message, "tool") && !label_if_late(message)) {
        // Without an id that anything matches, position is all there is to go by.
        free = std::find(free, results.end(), nullptr);
        if (free != results.end()) {
          *free = std::move(message);
          continue;
        }
      }
      rest.push_back(std::move(message));
    }
    append_results(results, paired);
    for (Json& message : rest) paired.push_back(std::move(message));
    for (Json& call : std::exchange(calls_, {})) {
      if (const std::string id = id_in(call, "id"); !id.empty()) earlier_[id] = std::move(call);
    }
    open_.clear();
  }

 private:
  // A result for a call of an earlier round stays where it is, and says what it answers.
  bool label_if_late(Json& result) {
    const auto call = earlier_.find(id_in(result, "tool_call_id"));
    if (call == earlier_.end()) return false;
    content_of(result).insert(0, format_text("[Result of the earlier call {}]\n",
                                             abridged(call_text(call->second), 400)));
    earlier_.erase(call);
    return true;
  }

  // A gap would shift the later results to the wrong calls, so it is filled.
  void append_results(std::vector<Json>& results, Json& paired) const {
    while (!results.empty() && results.back().is_null()) results.pop_back();
    for (size_t index = 0; index < results.size(); ++index) {
      if (results[index].is_null()) {
        results[index] = {{"role", "tool"},
                          {"content", "[This call has no result]"},
                          {"tool_call_id", id_in(calls_[index], "id")}};
      }
      paired.push_back(std::move(results[index]));
    }
  }

  std::vector<Json> calls_;
  std::multimap<std::string, size_t> open_;  // the calls that have no result yet, by id
  std::map<std::string, Json> earlier_;      // the calls of past rounds, by id
};

}  // namespace

Json read_history(const Field& messages, const ContentReader& reader, std::string_view separator) {
  if (messages.required().size() == 0) messages.reject("must hold at least one message");
  Json history = Json::array();
  for (size_t index = 0; index < messages.size(); ++index) {
    Json message = read_message(messages.at(index), reader, separator);
    if (history.size() == 1 && has_role(history[0], "system") && has_role(message, "system")) {
      content_of(history[0]) += "\n\n" + content_of(message);
    } else {
      history.push_back(std::move(message));
    }
  }
  return history;
}

Json pair_results(Json messages) {
  Json paired = Json::array();
  ResultPairer pairer;
  for (auto next = messages.begin(); next != messages.end();) {
    for (; next != messages.end() && has_role(*next, "assistant"); ++next) {
      pairer.add_calls(*next);
      paired.push_back(std::move(*next));
    }
    std::vector<Json> round;
    for (; next != messages.end() && !has_role(*next, "assistant"); ++next) {
      round.push_back(std::move(*next));
    }
    pairer.finish(std::move(round), paired);
  }
  return paired;
}

Json arguments_object(const std::string& arguments) {
  try {
    return parse_exact_json_object(arguments, "arguments");
  } catch (const Error&) {
    return {{"invalid_json", arguments}};
  }
}

std::string call_text(const Json& call) {
  const Json& function = call.at("function");
  return format_text(R"({{"name": {}, "parameters": {}}})", json_text(function.at("name")),
                     json_text(function.at("arguments")));
}

bool has_role(const Json& message, std::string_view role) {
  return message.at("role").get_ref<const std::string&>() == role;
}

std::string& content_of(Json& message) { return message.at("content").get_ref<std::string&>(); }

}  // namespace nybble::server
