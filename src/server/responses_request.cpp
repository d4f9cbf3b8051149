#include "server/responses_request.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/content.h"
#include "server/history.h"
#include "server/prompt_tools.h"
#include "server/template_variables.h"
#include "server/translation.h"

namespace nybble::server {
namespace {

constexpr std::string_view kCall = "_call";
constexpr std::string_view kOutput = "_output";

bool includes(const Field& body, std::string_view extra) {
  return std::ranges::any_of(body["include"].items(),
                             [&](const Field& each) { return each.required_text() == extra; });
}

void refuse_unsupported(const Field& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name].unused()) continue;
    body[name].reject(
        "is not supported, as nothing is stored; send the whole conversation as input");
  }
  if (!body["background"].unused()) body["background"].reject("is not supported; use stream");
  constexpr std::string_view kUseChat = "asks for log-probabilities; use /v1/chat/completions";
  if (body["top_logprobs"].integer(0, kLargestInt) > 0) body["top_logprobs"].reject(kUseChat);
  if (includes(body, "message.output_text.logprobs")) {
    body["include"].reject(format_text("has message.output_text.logprobs, and so {}", kUseChat));
  }
  for (const Field& field : {body["context_management"], body["reasoning"]["experimental"],
                             body["prompt_cache_options"]["prewarm"],
                             body["previous_input_messages"], body["enable_response_messages"]}) {
    if (!field.unused()) field.reject("is not supported; leave it out");
  }
  const Field mode = body["reasoning"]["mode"];
  if (mode.text().value_or("standard") != "standard") mode.must_be("standard");
}

// The request's own settings, or those of a configuration_update.
void add_settings(Json& chat, const Field& settings) {
  if (const auto effort = settings["reasoning"]["effort"].text())
    chat["reasoning_effort"] = *effort;
  const Field format = settings["text"]["format"];
  if (format.present()) chat["response_format"] = response_format(format);
}

void add_template_variables(Json& chat, const Field& body, const ServedModel& model,
                            Omissions& omissions) {
  const Field context = body["reasoning"]["context"];
  if (const std::string turns = context.text().value_or("auto"); turns != "auto") {
    if (turns != "all_turns" && turns != "current_turn") {
      context.must_be("auto, current_turn or all_turns");
    }
    set_template_variable(chat, "preserve_thinking", turns == "all_turns");
  } else if (includes(body, "reasoning.encrypted_content") &&
             !read_default_variables(model.default_template_kwargs).contains("preserve_thinking")) {
    // The client carries its reasoning from turn to turn, and keeping it keeps the cached prefix.
    set_template_variable(chat, "preserve_thinking", true);
  }
  // Codex sends it unasked. Like the effort, it is for the template to act on.
  const Field verbosity = body["text"]["verbosity"];
  if (!verbosity.present()) return;
  set_template_variable(chat, "verbosity", verbosity.required_text());
  const ChatTemplate* chat_template = model.chat_template;
  if (chat_template != nullptr && chat_template->source().find("verbosity") == std::string::npos) {
    omissions.add("a hint that the chat template does not read", verbosity);
  }
}

std::string type_of(const Field& item) {
  const bool is_reference = !item["role"].present() && item["id"].present();
  return item["type"].text().value_or(is_reference ? "item_reference" : "message");
}

// Builds the chat's messages from the items of `input`.
class History {
 public:
  History(Json& chat, ResponseToolList& tools, Omissions& omissions, std::string_view separator)
      : chat_(chat), tools_(tools), reader_(tools.table(), omissions), separator_(separator) {}

  void add_text(std::string_view role, const std::string& text) {
    if (role == "assistant") return add_paragraph(content_of(assistant_turn()), text);
    messages_.push_back(text_message(role, text));
  }

  void add_item(const Field& item) {
    const std::string type = type_of(item);
    if (type == "message") {
      add_message(item);
    } else if (type == "agent_message") {
      add_agent_message(item);
    } else if (type == "reasoning") {
      add_reasoning(item);
    } else if (type == "additional_tools" || type == "configuration_update") {
      add_update(item, type);
    } else if (type == "item_reference") {
      add_text("system", reader_.omissions().note("an earlier item", item, "it is not stored"));
    } else if (type.ends_with(kOutput)) {
      add_output(item, type);
    } else if (type.ends_with(kCall) || type == "program") {
      add_call(item, type);
    } else {
      const bool by_assistant = type == "mcp_list_tools" || type == "mcp_approval_request";
      add_text(by_assistant ? "assistant" : "system", reader_.record(item));
    }
  }

  Json take() {
    if (messages_.empty()) add_text("user", "");
    return std::move(messages_);
  }

 private:
  // The items of one turn of the assistant's make one message.
  Json& assistant_turn() {
    if (messages_.empty() || !has_role(messages_.back(), "assistant")) {
      messages_.push_back(text_message("assistant", ""));
    }
    assistant_spoke_ = true;
    return messages_.back();
  }

  void add_message(const Field& item) {
    const std::string role = item["role"].required_text();
    if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
      item["role"].must_be("user, assistant, system or developer");
    }
    add_text(role, reader_.text(item["content"], separator_));
  }

  // From another agent. For a server that is not OpenAI's, Codex leaves the "encrypted" part plain.
  void add_agent_message(const Field& item) {
    const Field content = item["content"];
    if (!content.is_list()) return add_text("user", reader_.text(content, separator_));
    std::string text;
    for (const Field& part : content.items()) {
      const bool wrapped = !part.is_text() && part["type"].text() == "encrypted_content";
      text += wrapped ? part["encrypted_content"].required_text() : reader_.part(part);
    }
    add_text("user", text);
  }

  void add_reasoning(const Field& item) {
    const Field parts = item[item["content"].unused() ? "summary" : "content"];
    if (parts.unused() && !item["encrypted_content"].unused()) {
      reader_.omissions().add("encrypted reasoning", item);
    }
    for (const Field& part : parts.items()) {
      Json& reasoning = *assistant_turn().emplace("reasoning", "").first;
      add_paragraph(reasoning.get_ref<std::string&>(), part["text"].required_text());
    }
  }

  // A call with no call_id was run by OpenAI's servers, and its item holds all that is known.
  void add_call(const Field& item, std::string_view type) {
    const auto id = item["call_id"].text();
    Json call;
    if (type == "function_call") {
      call = tool_call(id.value_or(""), called_name(item), item["arguments"].required_text());
    } else if (type == "custom_tool_call") {
      call =
          tool_call(id.value_or(""), called_name(item), {{"input", item["input"].required_text()}});
    } else if (!id) {
      return add_text("assistant", reader_.record(item));
    } else {
      if (type.ends_with(kCall)) type.remove_suffix(kCall.size());
      const Field arguments = item["arguments"];
      const bool usable =
          arguments.is_text() || (arguments.present() && arguments.json().is_object());
      call = tool_call(*id, std::string(type),
                       usable ? arguments.json() : readable_fields(item.json()));
    }
    assistant_turn()["tool_calls"].push_back(std::move(call));
  }

  void add_output(const Field& item, const std::string& type) {
    // The output of local_shell names its call in `id`.
    const auto id =
        item[type == "local_shell_call_output" && !item["call_id"].present() ? "id" : "call_id"]
            .text();
    if (type != "tool_search_output") {
      return messages_.push_back(tool_result(id.value_or(""), output_text(item, type)));
    }
    std::string text;
    for (const std::string& name : tools_.add_all(item["tools"], true)) {
      add_paragraph(text, reader_.tool_reference(name));
    }
    if (text.empty()) text = "No tool was found.";
    if (!id) return add_text("assistant", text);
    messages_.push_back(tool_result(*id, text));
  }

  std::string output_text(const Field& item, const std::string& type) const {
    const Field output = item["output"];
    if (type == "function_call_output" || type == "custom_tool_call_output") {
      return reader_.text(output, separator_);
    }
    if (type == "computer_call_output") return reader_.part(output);
    std::string text = item["status"].text() == "failed" ? "[The tool reported an error]" : "";
    add_paragraph(text, output.is_text() ? output.required_text() : reader_.record(item));
    return text;
  }

  // Once the assistant has spoken, new tools are shown in place, which keeps the cached prefix.
  void add_update(const Field& item, const std::string& type) {
    add_settings(chat_, item);
    const ResponseToolList::Changes changes =
        type == "additional_tools"
            ? ResponseToolList::Changes{tools_.add_all(item["tools"], assistant_spoke_)}
            : tools_.update(item["tools"], assistant_spoke_);
    std::string text;
    for (const std::string& name : changes.added) add_paragraph(text, reader_.loaded_tool(name));
    for (const std::string& name : changes.removed) {
      if (!is_deferred(Field(*tools_.table().find(name)))) continue;  // It leaves the head.
      add_paragraph(text, format_text("The tool {} can no longer be called.", name));
    }
    const bool only_declares = type == "additional_tools" && !assistant_spoke_;
    if (!only_declares && !text.empty()) add_text("system", text);
  }

  Json& chat_;
  ResponseToolList& tools_;
  ContentReader reader_;
  std::string_view separator_;
  Json messages_ = Json::array();
  bool assistant_spoke_ = false;
};

// Neither of these is a conversation that could go on.
void check_items(const std::vector<Field>& items) {
  const auto is_reference = [](const Field& item) { return type_of(item) == "item_reference"; };
  if (std::ranges::all_of(items, is_reference)) {
    items.front().reject("is a reference, and nothing is stored; send the item itself");
  }
  if (type_of(items.back()) == "compaction_trigger") {
    items.back().reject(
        "is a compaction_trigger, which is not supported; ask the model for a summary instead");
  }
}

}  // namespace

Json response_as_chat(const Field& body, const ServedModel& model, ResponseTools& tools) {
  refuse_unsupported(body);
  Json chat = shared_chat_fields(body, {"input", "instructions", "tools", "tool_choice", "prompt"});
  Omissions omissions;
  add_settings(chat, body);
  add_template_variables(chat, body, model, omissions);
  ResponseToolList list(omissions);
  list.add_all(body["tools"], false);

  History history(chat, list, omissions, model.part_separator);
  if (!body["instructions"].unused())
    history.add_text("system", body["instructions"].required_text());
  const Field input = body["input"];
  if (input.required().is_text()) {
    history.add_text("user", input.required_text());
  } else {
    if (!input.is_list() || input.size() == 0) input.must_be("a string or a list of items");
    const std::vector<Field> items = input.items();
    check_items(items);
    for (const Field& item : items) history.add_item(item);
  }
  chat["messages"] = history.take();
  chat["tools"] = list.table().offered();
  tools = list.forms();
  if (const Field choice = body["tool_choice"]; choice.present()) {
    chat["tool_choice"] = list.choice(choice);
  }
  omissions.log();
  return chat;
}

}  // namespace nybble::server
