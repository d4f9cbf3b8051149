#include "server/anthropic_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/blanks.h"
#include "server/answer.h"
#include "server/anthropic_tools.h"
#include "server/content.h"
#include "server/history.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

// Claude Code's header differs in every request, and would defeat the prefix cache. It is one line,
// of pairs such as "cch=1a2b;".
std::string without_billing_header(const std::string& text) {
  constexpr std::string_view kName = "x-anthropic-billing-header";
  if (!text.starts_with(kName)) return text;
  const size_t line_end = std::min(text.find('\n'), text.size());
  size_t end = std::min(text.find(':'), line_end - 1) + 1;
  const size_t first_pair = end;
  while (end < line_end) {
    const size_t start = std::min(text.find_first_not_of(' ', end), line_end);
    const size_t stop = std::min(text.find(' ', start), line_end);
    if (std::string_view(text).substr(start, stop - start).find('=') == text.npos) break;
    end = stop;
  }
  return std::string(trimmed(std::string_view(text).substr(end == first_pair ? line_end : end)));
}

// Builds the chat's messages from Anthropic's.
class History {
 public:
  explicit History(const ContentReader& reader) : reader_(reader) {}

  void add_system(const Field& content) {
    std::string text;
    for (const Field& block : blocks_of(content)) {
      add_paragraph(text, without_billing_header(text_of_block(block)));
    }
    if (text.empty()) return;
    if (leading_system_ == messages_.size()) ++leading_system_;
    messages_.push_back(text_message("system", text));
  }

  // Tool results become messages of their own, before the rest of the user's.
  void add_turn(const std::string& role, const Field& content) {
    Json turn = text_message(role, "");
    std::string reasoning;
    bool gave_messages = false;
    for (const Field& block : blocks_of(content.required())) {
      const std::string type = block.is_text() ? "text" : block["type"].required_text();
      if (type == "thinking") {
        add_paragraph(reasoning, block["thinking"].required_text());
      } else if (type == "redacted_thinking" || type == "fallback") {
        reader_.omissions().add(type, block);
      } else if (type == "tool_use" && role == "assistant") {
        turn["tool_calls"].push_back(tool_call(
            block["id"].required_text(), block["name"].required_text(), block["input"].object()));
      } else if (type == "tool_result" && role == "user") {
        add_result(block);
        gave_messages = true;
      } else if (type == "compaction") {
        gave_messages = compact(block) || gave_messages;
      } else {
        add_paragraph(content_of(turn), text_of_block(block));
      }
    }
    if (!reasoning.empty()) turn["reasoning"] = reasoning;
    if (!gave_messages || turn != text_message(role, "")) messages_.push_back(std::move(turn));
  }

  Json take() { return std::move(messages_); }

 private:
  static std::vector<Field> blocks_of(const Field& content) {
    return content.is_text() ? std::vector{content} : content.items();
  }

  std::string text_of_block(const Field& block) const {
    const std::string type = block.is_text() ? "text" : block["type"].text().value_or("");
    if (type == "tool_addition" || type == "tool_removal") {
      const Field tool = block["tool"];
      const auto name = (tool["definition"].present() ? tool["definition"] : tool)["name"].text();
      if (!name) return reader_.record(block);
      return type == "tool_addition" ? reader_.loaded_tool(*name) : "";
    }
    return reader_.part(block);
  }

  void add_result(const Field& block) {
    std::string text = block["is_error"].boolean(false) ? "[The tool reported an error]" : "";
    for (const Field& part : blocks_of(block["content"])) add_paragraph(text, reader_.part(part));
    messages_.push_back(tool_result(block["tool_use_id"].required_text(), text));
  }

  // A summary stands for all the turns before it. A compaction that failed has none.
  bool compact(const Field& block) {
    if (block["content"].unused()) {
      reader_.omissions().add("a compaction with no readable summary", block);
      return false;
    }
    messages_.get_ref<Json::array_t&>().resize(leading_system_);
    std::string text = "[Summary of the conversation so far]\n" + block["content"].required_text();
    for (const Field& change : block["tool_changes"].items()) {
      add_paragraph(text, text_of_block(change));
    }
    messages_.push_back(text_message("user", text));
    return true;
  }

  const ContentReader& reader_;
  Json messages_ = Json::array();
  size_t leading_system_ = 0;  // messages
};

// Sets the messages, and the effort if a system message names one.
void add_messages(Json& chat, const Field& body, const ContentReader& reader, bool lost_all_tools) {
  const std::vector<Field> given = body["messages"].required().items();
  if (given.empty()) body["messages"].reject("must hold at least one message");
  const auto is_user = [](const Field& message) { return message["role"].text() == "user"; };
  const auto last_user = std::find_if(given.rbegin(), given.rend(), is_user);
  const Field* after_users = given.data() + (given.rend() - last_user);

  History history(reader);
  history.add_system(body["system"]);
  if (lost_all_tools) {  // A model that is asked to search with no tool makes the results up.
    history.add_system(
        Field(Json("The tools that this request asked for, such as web search, are "
                   "not available. Say so if you need one, and invent no results.")));
  }
  for (const Field& message : given) {
    const std::string role = message["role"].required_text();
    if (role == "user" || role == "assistant") {
      history.add_turn(role, message["content"]);
      continue;
    }
    if (role != "system") message["role"].must_be("user, assistant or system");
    const bool cleared =
        message["clear_at"].text() == "next_user_message" && &message < after_users;
    if (!cleared) history.add_system(message["content"]);
    if (const auto effort = message["output_config"]["effort"].text()) {
      chat["reasoning_effort"] = *effort;
    }
  }
  Json& messages = chat["messages"] = history.take();
  if (messages.empty()) messages.push_back(text_message("user", ""));
  chat["continue_final_message"] =
      has_role(messages.back(), "assistant") && !messages.back().contains("tool_calls");
}

// A turn is all that the assistant does between two messages of the user's.
void keep_thinking(Json& chat, const Field& keep) {
  const bool all = keep.present() && (keep.is_text() ? keep.json() : keep["type"].json()) == "all";
  set_template_variable(chat, "preserve_thinking", true);
  if (all) return;
  int64_t turns_left = keep["value"].integer(0, kLargestInt).value_or(1);
  bool in_turn = false;
  Json& messages = chat["messages"];
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    if (has_role(*message, "user") && std::exchange(in_turn, false)) --turns_left;
    in_turn = in_turn || message->contains("reasoning");
    if (turns_left <= 0) message->erase("reasoning");
  }
}

void apply_context_edits(Json& chat, const Field& edits) {
  for (const Field& edit : edits.items()) {
    if (!edit["type"].required_text().starts_with("clear_thinking_")) {
      edit["type"].must_be("clear_thinking_20251015, as this server makes no other edits");
    }
  }
  if (edits.size() > 0) keep_thinking(chat, edits.at(edits.size() - 1)["keep"]);
}

void add_thinking(Json& chat, const Field& body, const ServedModel& model) {
  const Field thinking = body["thinking"];
  if (!thinking.present()) return;
  const std::string type = thinking["type"].required_text();
  if (type == "disabled" || type == "between_tools") {
    chat["reasoning_effort"] = model.disabled_thinking_effort;
    return;
  }
  if (type != "enabled" && type != "adaptive") {
    thinking["type"].must_be("enabled, adaptive, between_tools or disabled");
  }
  set_template_variable(chat, "enable_thinking", true);
  const Field field = thinking["budget_tokens"];
  const auto budget = field.integer(0, kLargestInt);
  if (!budget || !model.parses_reasoning) return;
  if (can_limit_thinking(model)) {
    chat["thinking_token_budget"] = *budget;
  } else if (*budget + 1 < body["max_tokens"].integer(0, kLargestInt).value_or(0)) {
    field.reject("needs a model whose <think> tags are tokens; use the type adaptive");
  }
}

void refuse_unsupported(const Field& body) {
  for (const Field& field : {body["thread"]["previous_message_id"], body["resumption"]["token"]}) {
    if (field.unused()) continue;
    field.reject("is not supported, as nothing is stored; send the whole conversation");
  }
  for (const Field& field : {body["compaction"], body["output_config"]["task_budget"]}) {
    if (!field.unused()) field.reject("is not supported; leave it out");
  }
}

}  // namespace

Json anthropic_as_chat(const Field& body, const ServedModel& model) {
  refuse_unsupported(body);
  Json chat = shared_chat_fields(body, {"messages", "system", "tools", "tool_choice"});
  if (const auto effort = body["output_config"]["effort"].text()) {
    chat["reasoning_effort"] = *effort;
  }
  Omissions omissions;
  const ToolTable tools = read_anthropic_tools(body, omissions);
  chat["tools"] = tools.offered();
  const auto is_hosted = [](const Field& tool) { return !tool["input_schema"].present(); };
  const bool lost_all_tools =
      chat["tools"].is_null() && std::ranges::any_of(body["tools"].items(), is_hosted);
  add_messages(chat, body, ContentReader(tools, omissions), lost_all_tools);
  add_anthropic_tool_choice(chat, body["tool_choice"]);
  apply_context_edits(chat, body["context_management"]["edits"]);
  add_thinking(chat, body, model);
  if (body["stop_sequences"].size() > 0) chat["stop"] = Json::array();
  for (const Field& stop : body["stop_sequences"].items()) {
    chat["stop"].push_back(stop.required_text());
  }
  for (const Field& format : {body["output_format"], body["output_config"]["format"]}) {
    if (format.present()) chat["response_format"] = response_format(format);
  }
  omissions.log();
  return chat;
}

}  // namespace nybble::server
