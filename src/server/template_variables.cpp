#include "server/template_variables.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <vector>

#include "base/log.h"

namespace nybble::server {
namespace {

constexpr std::array<std::string_view, 7> kEfforts = {"none", "minimal", "low", "medium",
                                                      "high", "xhigh",   "max"};
constexpr const char* kEffort = "reasoning_effort";

// Templates test these with `is false` or for truth, and the string "false" would fail both.
Json variable(const std::string& name, const Field& value) {
  const Json& json = value.json();
  if (name == "enable_thinking" || name == "preserve_thinking") {
    return json == 0 || json == 1 ? json == 1 : value.boolean(false);
  }
  const bool spelled = json == "true" || json == "True" || json == "false" || json == "False";
  return spelled && name.find("think") != std::string::npos ? Json(value.boolean(false)) : json;
}

void set_variables(Json& variables, const Field& given) {
  for (const std::string& name : given.keys()) {
    if (name == "messages" || name == "chat_template") given[name].reject("cannot be set");
    variables[name] = given[name].present() ? variable(name, given[name]) : Json();
  }
}

// Nearest first, and of two equally near the higher. Thinking is never turned off unasked.
std::vector<std::string_view> efforts_near(std::string_view wanted) {
  std::vector<std::string_view> near;
  if (!is_effort(wanted)) return near;
  const auto level = std::ranges::find(kEfforts, wanted) - kEfforts.begin();
  for (ptrdiff_t distance = 1; distance < std::ssize(kEfforts); ++distance) {
    for (const ptrdiff_t other : {level + distance, level - distance}) {
      if (other > 0 && other < std::ssize(kEfforts)) near.push_back(kEfforts[other]);
    }
  }
  return near;
}

// Agents send one effort to every model, and some templates refuse the levels that they lack.
void fit_effort(TemplateVariables& variables, const ChatTemplate& chat_template) {
  const std::string wanted = variables.given[kEffort].get<std::string>();
  Json all = variables.trusted;
  all.update(variables.given);
  if (accepts_variables(chat_template, all)) return;
  for (const std::string_view effort : efforts_near(wanted)) {
    all[kEffort] = effort;
    if (!accepts_variables(chat_template, all)) continue;
    log_info("the chat template refuses the effort {}, and gets {}", wanted, effort);
    variables.given[kEffort] = effort;
    return;
  }
  all.erase(kEffort);
  if (!accepts_variables(chat_template, all)) return;  // The effort is not what it refuses.
  log_info("the chat template refuses the effort {}, and gets none", json_string(abridged(wanted)));
  variables.given.erase(kEffort);
}

}  // namespace

TemplateVariables read_template_variables(const Field& body, const ServedModel& model) {
  TemplateVariables variables{.trusted = read_default_variables(model.default_template_kwargs)};
  if (const auto asked = body[kEffort].text()) {
    const auto mapped = model.reasoning_effort_map.find(*asked);
    const std::string effort = mapped != model.reasoning_effort_map.end() ? mapped->second : *asked;
    variables.given = {{kEffort, effort}, {"enable_thinking", effort != "none"}};
  }
  set_variables(variables.given, body["chat_template_kwargs"]);
  if (variables.given.value(kEffort, Json()).is_string())
    fit_effort(variables, *model.chat_template);
  // Like a role, a known level may be part of a token.
  if (const Json effort = variables.given.value(kEffort, Json());
      effort.is_string() && is_effort(effort.get<std::string>())) {
    variables.trusted[kEffort] = effort;
    variables.given.erase(kEffort);
  }
  return variables;
}

bool is_effort(std::string_view name) { return std::ranges::count(kEfforts, name) > 0; }

Json read_default_variables(const std::string& flag) {
  constexpr const char* kName = "--default-chat-template-kwargs";
  Json variables = Json::object();
  if (flag.empty()) return variables;
  const Json named = {{kName, parse_json_object(flag, kName)}};
  set_variables(variables, Field(named)[kName]);
  return variables;
}

std::map<std::string, std::string> read_effort_map(const std::string& flag) {
  constexpr const char* kName = "--reasoning-effort-map";
  std::map<std::string, std::string> efforts;
  if (flag.empty()) return efforts;
  const Json named = {{kName, parse_json_object(flag, kName)}};
  const Field map = Field(named)[kName];
  for (const std::string& effort : map.keys()) {
    if (!is_effort(effort)) {
      map[effort].reject("is no effort; use none, minimal, low, medium, high, xhigh or max");
    }
    efforts[effort] = map[effort].required_text();
  }
  return efforts;
}

}  // namespace nybble::server
