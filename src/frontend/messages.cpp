#include "frontend/messages.h"

namespace nybble {
namespace {

using Kind = ContentPart::Kind;

constexpr std::string_view kRoles[] = {"system", "user", "assistant", "tool"};

Json template_message(const ChatMessage& message) {
  Json json = {{"role", kRoles[static_cast<int>(message.role)]},
               {"content", message.content.text()}};
  if (message.name) json.add("name", message.name);
  if (message.call_id) json.add("tool_call_id", message.call_id);
  for (const char* key : {"reasoning_content", "reasoning"}) {
    if (message.reasoning) json.add(key, message.reasoning);
  }
  Json calls;
  for (const ToolCall& call : message.calls) {
    Json each = call.id ? Json{{"id", call.id}} : Json();
    each.add("type", "function");
    each.add("function", {{"name", call.name}, {"arguments", call.arguments}});
    calls.push(std::move(each));
  }
  // Templates test for the key, so an empty list must leave none.
  if (calls.present()) json.add("tool_calls", std::move(calls));
  return json;
}

}  // namespace

void MessageContent::append(ContentPart part) {
  if (part.kind == Kind::text && !empty() && parts_.back().kind == Kind::text) {
    parts_.back().text += part.text;
  } else if (part.kind != Kind::text || !part.text.empty()) {
    parts_.push_back(std::move(part));
  }
}

MessageContent& MessageContent::operator+=(const MessageContent& more) {
  for (const ContentPart& part : more.parts_) append(part);
  return *this;
}

void MessageContent::add_paragraph(const MessageContent& paragraph) {
  if (!empty() && !paragraph.empty()) *this += "\n\n";
  *this += paragraph;
}

std::string MessageContent::text() const {
  std::string text;
  for (const ContentPart& part : parts_) {
    text += part.kind == Kind::text ? part.text : omission_note(medium_name(part.kind));
  }
  return text;
}

std::string_view medium_name(Kind kind) {
  constexpr std::string_view kNames[] = {"text", "image", "audio", "video"};
  return kNames[static_cast<int>(kind)];
}

std::string omission_note(std::string_view what, std::string_view reason) {
  return format_text("[{} left out: {}]", what, reason);
}

void add_paragraph(std::string& text, const std::string& paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

std::string ToolCall::text() const {
  return format_text(R"({{"name": {}, "parameters": {}}})", json_string(name), arguments.dump());
}

Json arguments_object(const std::string& arguments) {
  if (arguments.empty()) return Json::object();
  try {
    return Json::parse_request(arguments, "arguments", /*keep_digits=*/true);
  } catch (const Error&) {
    return {{"invalid_json", arguments}};
  }
}

ChatRole read_role(const Json& name) {
  const std::string role = name.text();
  if (role == "developer") return ChatRole::system;
  if (role == "function") return ChatRole::tool;
  for (size_t index = 0; index < std::size(kRoles); ++index) {
    if (role == kRoles[index]) return static_cast<ChatRole>(index);
  }
  name.must_be("system, developer, user, assistant, tool or function");
}

void add_to_description(FunctionTool& tool, const std::string& paragraph) {
  add_paragraph(tool.description ? *tool.description : tool.description.emplace(), paragraph);
}

Json template_messages(const ChatMessages& messages) {
  Json list = Json::array();
  for (const ChatMessage& message : messages) list.push(template_message(message));
  return list;
}

Json template_tool(const FunctionTool& tool) {
  Json function = {{"name", tool.name}};
  if (tool.description) function.add("description", tool.description);
  if (tool.parameters.present()) function.add("parameters", tool.parameters);
  if (tool.strict) function.add("strict", tool.strict);
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace nybble
