#include "server/fitting.h"

#include <nlohmann/json.hpp>

#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "base/blanks.h"
#include "base/error.h"
#include "server/content.h"
#include "server/history.h"

namespace nybble::server {
namespace {

// Agents put these around what they add to a conversation themselves.
constexpr std::string_view kReminderOpen = "<system-reminder>";
constexpr std::string_view kReminderClose = "</system-reminder>";

bool is_only_reminders(std::string_view text) {
  text = trimmed(text);
  if (text.empty()) return false;
  while (text.starts_with(kReminderOpen)) {
    const size_t close = text.find(kReminderClose);
    if (close == std::string_view::npos) return false;
    text = trimmed(text.substr(close + kReminderClose.size()));
  }
  return text.empty();
}

std::string as_reminder(const std::string& text) {
  if (text.empty() || is_only_reminders(text)) return text;
  return format_text("{}\n{}\n{}", kReminderOpen, text, kReminderClose);
}

// Moved to the front, a late system message would spoil the cached prefix. As a turn of the user's,
// it would end a tool loop, and templates drop the reasoning of a loop that has ended. So inside a
// loop it joins the result before it.
Json place_system_messages(Json messages, const TemplateTraits& traits) {
  Json placed = Json::array();
  for (Json& message : messages) {
    const bool system = has_role(message, "system");
    const bool in_loop = !placed.empty() && has_role(placed.back(), "tool");
    const bool reminds = system
                             ? !traits.reminder
                             : has_role(message, "user") && is_only_reminders(content_of(message));
    if (in_loop && reminds) {
      add_paragraph(content_of(placed.back()), as_reminder(content_of(message)));
      continue;
    }
    if (system && !in_loop && !(placed.empty() ? traits.system : traits.late_system)) {
      message["role"] = "user";
    }
    placed.push_back(std::move(message));
  }
  return placed;
}

Json one_call_a_turn(Json messages) {
  Json split = Json::array();
  for (auto next = messages.begin(); next != messages.end();) {
    Json turn = std::move(*next++);
    if (!turn.contains("tool_calls")) {
      split.push_back(std::move(turn));
      continue;
    }
    for (Json& call : std::exchange(turn["tool_calls"], nullptr)) {
      turn["tool_calls"] = Json::array({std::move(call)});
      split.push_back(std::exchange(turn, {{"role", "assistant"}, {"content", ""}}));
      if (next != messages.end() && has_role(*next, "tool")) split.push_back(std::move(*next++));
    }
  }
  return split;
}

void write_calls_as_text(Json& messages) {
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (const Json& call : message["tool_calls"]) {
      add_paragraph(content_of(message), call_text(call));
    }
    message.erase("tool_calls");
  }
}

void write_results_as_text(Json& messages) {
  for (Json& message : messages) {
    if (!has_role(message, "tool")) continue;
    message = {{"role", "user"}, {"content", "[Result of the call]\n" + content_of(message)}};
  }
}

void renumber_calls(Json& messages) {
  std::map<std::string, size_t> numbers;
  const auto renumber = [&](Json& id) {
    const size_t number = numbers.try_emplace(json_text(id), numbers.size()).first->second;
    id = format_text("{:09}", number);
  };
  for (Json& message : messages) {
    if (has_role(message, "tool")) renumber(message["tool_call_id"]);
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) renumber(call["id"]);
  }
}

Json::iterator after_system(Json& messages) {
  return std::next(messages.begin(), has_role(messages.front(), "system") ? 1 : 0);
}

bool opens_with_user(Json& messages) {
  const auto first = after_system(messages);
  return first != messages.end() && has_role(*first, "user");
}

}  // namespace

Json fit_messages(Json messages, const TemplateTraits& traits, bool has_tools) {
  messages = place_system_messages(std::move(messages), traits);
  if (!traits.calls) write_calls_as_text(messages);
  if (!traits.parallel_calls) messages = one_call_a_turn(std::move(messages));
  if (!traits.results) write_results_as_text(messages);
  if (!traits.any_call_id) renumber_calls(messages);
  // Llama's template takes the first message for the user's, whatever its role.
  if (has_tools && !traits.opening_call && !opens_with_user(messages)) {
    return with_opening_user(std::move(messages));
  }
  return messages;
}

Json with_opening_user(Json messages) {
  messages.insert(after_system(messages), Json{{"role", "user"}, {"content", ""}});
  return messages;
}

Json as_plain_turns(Json messages, const TemplateTraits& traits) {
  write_calls_as_text(messages);
  write_results_as_text(messages);
  Json turns = Json::array();
  for (Json& message : messages) {
    if (has_role(message, "system") && !(turns.empty() && traits.system)) message["role"] = "user";
    if (!turns.empty() && turns.back()["role"] == message["role"]) {
      add_paragraph(content_of(turns.back()), content_of(message));
    } else {
      turns.push_back(std::move(message));
    }
  }
  return opens_with_user(turns) ? turns : with_opening_user(std::move(turns));
}

}  // namespace nybble::server
