#include "server/template_traits.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"

namespace nybble::server {
namespace {

// Digits, which survive a change of case and every kind of quoting.
constexpr const char* kMark = "5550123";
constexpr const char* kOtherMark = "5550456";
constexpr const char* kId = "call00001";
constexpr const char* kOtherId = "call00002";

using Messages = std::vector<Json>;
using Prompt = std::optional<std::string>;  // empty if the template fails

Prompt render(const ChatTemplate& chat_template, Json variables, const Messages& messages) {
  variables["messages"] = messages;
  variables.emplace("add_generation_prompt", true);
  try {
    return chat_template.render(variables);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool shows(const Prompt& prompt, const char* mark) {
  return prompt && prompt->find(mark) != std::string::npos;
}

Json message(const char* role, const Json& content) {
  return {{"role", role}, {"content", content}};
}

Json call(const char* id, const char* value) {
  return {{"id", id},
          {"type", "function"},
          {"function", {{"name", "look"}, {"arguments", {{"at", value}}}}}};
}

Json calling(const std::vector<Json>& calls) {
  return {{"role", "assistant"}, {"content", ""}, {"tool_calls", calls}};
}

Json result(const char* id, const char* text) {
  return {{"role", "tool"}, {"content", text}, {"tool_call_id", id}, {"name", "look"}};
}

Json tools(const std::string& name) {
  const Json at = {{"type", "string"}, {"description", "Where"}};
  const Json parameters = {
      {"type", "object"}, {"properties", {{"at", at}}}, {"required", Json::array({"at"})}};
  const Json function = {{"name", name}, {"description", "Looks"}, {"parameters", parameters}};
  return Json::array({{{"type", "function"}, {"function", function}}});
}

class Prober {
 public:
  Prober(const ChatTemplate& chat_template, const Json& variables)
      : template_(chat_template), variables_(variables) {}

  TemplateTraits traits() const {
    const Json system = message("system", kMark);
    const Json documents = Json::array({{{"title", "a"}, {"text", kMark}}});
    TemplateTraits traits{
        .system = shows(prompt({system, user_}), kMark),
        .late_system = shows(prompt({user_, system}), kMark),
        .tools = shows(prompt({user_}, {{"tools", tools(std::string("look") + kMark)}}), kMark),
        .documents = shows(prompt({user_}, {{"documents", documents}}), kMark),
        .can_stop_thinking = can_stop_thinking()};
    probe_loop(traits);
    return traits;
  }

 private:
  Prompt prompt(const Messages& messages, const Json& extra = Json::object()) const {
    Json variables = variables_;
    variables.update(extra);
    return render(template_, std::move(variables), messages);
  }

  void probe_loop(TemplateTraits& traits) const {
    const auto loop = [&](const Messages& messages) {
      return traits.tools ? prompt(messages, {{"tools", tools("look")}}) : prompt(messages);
    };
    const Json marked_call = calling({call(kId, kMark)});
    const Json answer = result(kId, "b");
    const Prompt round = loop({user_, marked_call, result(kId, kOtherMark)});
    traits.calls = shows(round, kMark);
    traits.results = shows(round, kOtherMark);
    traits.any_call_id = !round || loop({user_, calling({call("1", "a")}), result("1", "b")});
    traits.opening_call = !traits.calls || shows(loop({marked_call, answer, user_}), kMark);

    const Prompt both = loop({user_, calling({call(kId, kMark), call(kOtherId, kOtherMark)}),
                              answer, result(kOtherId, "c")});
    traits.parallel_calls = shows(both, kMark) && shows(both, kOtherMark);

    Json thinker = calling({call(kId, "a")});
    thinker.update({{"reasoning_content", kMark}, {"reasoning", kMark}});
    const Prompt reminded = loop({user_, thinker, answer, message("system", kOtherMark)});
    traits.reminder = shows(reminded, kOtherMark) &&
                      shows(reminded, kMark) == shows(loop({user_, thinker, answer}), kMark);
  }

  bool can_stop_thinking() const {
    const auto with = [&](std::string_view effort) {
      return prompt({user_}, {{"reasoning_effort", effort}, {"enable_thinking", effort != "none"}});
    };
    const Prompt off = with("none");
    return off && std::ranges::none_of(std::array{"low", "medium", "high", "xhigh", "max"},
                                       [&](const char* effort) { return with(effort) == off; });
  }

  const ChatTemplate& template_;
  const Json& variables_;
  const Json user_ = message("user", "a");
};

}  // namespace

TemplateTraits probe_template(const ChatTemplate& chat_template, const Json& variables) {
  // A template that needs a request's variables says nothing here, so its messages stay as sent.
  if (!accepts_variables(chat_template, variables)) return {};
  return Prober(chat_template, variables).traits();
}

std::string part_separator(const ChatTemplate& chat_template) {
  const auto with = [&](const Json& content) {
    return render(chat_template, Json::object(), {message("user", content)});
  };
  const Prompt parts =
      with(Json::array({{{"type", "text"}, {"text", "a"}}, {{"type", "text"}, {"text", "b"}}}));
  return parts && parts == with("ab") ? "" : "\n";
}

bool accepts_variables(const ChatTemplate& chat_template, const Json& variables) {
  return render(chat_template, variables, {message("user", "a")}).has_value();
}

}  // namespace nybble::server
