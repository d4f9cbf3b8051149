// Reads a request in the form of Anthropic's Messages API.
#include <algorithm>
#include <utility>

#include "base/blanks.h"
#include "frontend/content.h"
#include "frontend/fields.h"
#include "server/routes.h"

namespace nybble::server {
namespace {

constexpr std::string_view kHostedSearch = "tool_search";
constexpr std::string_view kHostedTypes[] = {"web_search_", "web_fetch_",  "code_execution_",
                                             "advisor_",    "mcp_toolset", "wait_",
                                             kHostedSearch};

// The tools that Anthropic's servers run are left out.
void add_tool(const Json& tool, bool deferred, ContentReader& reader) {
  const std::string type = tool["type"].text_or("custom");
  if (std::ranges::any_of(kHostedTypes, [&](auto hosted) { return type.starts_with(hosted); })) {
    if (type.starts_with(kHostedSearch)) reader.tools.stop_deferring();
    return reader.omit("the hosted tool " + type, tool);
  }
  if (type != "custom") {
    tool["type"].must_be("custom, with an input_schema, as this model knows no built-in tool");
  }
  FunctionTool function =
      read_flat_tool(tool["name"].text(), tool, tool["input_schema"].required());
  if (const Json examples = tool["input_examples"]; examples.size() > 0) {
    add_to_description(function, "Examples of input: " + examples.dump());
  }
  function.deferred = deferred;
  reader.tools.define(std::move(function));
}

void apply_tool_change(const Json& block, ContentReader& reader) {
  const std::string type = block["type"].text();
  if (type == "compaction") {
    for (const Json& change : block["tool_changes"].items()) apply_tool_change(change, reader);
  }
  if (type != "tool_addition" && type != "tool_removal") return;
  const Json tool = block["tool"];
  if (tool["definition"].present()) {
    add_tool(tool["definition"], true, reader);
  } else if (tool["type"].text() == "tool_reference") {
    reader.tools.set_offered(tool["name"].text(), type == "tool_addition");
  }
}

// As they stand after the history's additions and removals.
void read_tools(const Json& body, ContentReader& reader) {
  for (const Json& tool : body["tools"].items()) {
    add_tool(tool, tool["defer_loading"].boolean_or(false), reader);
  }
  for (const Json& server : body["mcp_servers"].items()) reader.omit("a hosted MCP server", server);
  if (!body["container"].unused()) reader.omit("a hosted container", body["container"]);
  for (const Json& message : body["messages"].items()) {
    if (!message["content"].is_array()) continue;
    for (const Json& block : message["content"].items()) {
      if (!block.is_text()) apply_tool_change(block, reader);
    }
  }
}

ToolChoice read_tool_choice(const Json& field) {
  using Mode = ToolChoice::Mode;
  const std::string type = field["type"].require_one_of({"auto", "any", "tool", "none"});
  return {.mode = type == "auto"   ? Mode::automatic
                  : type == "any"  ? Mode::required
                  : type == "tool" ? Mode::named
                                   : Mode::none,
          .allowed = type == "tool" ? std::optional(std::set{field["name"].text()}) : std::nullopt,
          .parallel = !field["disable_parallel_tool_use"].boolean_or(false)};
}

// Claude Code's header differs in every request, and would defeat the prefix cache. It is one line,
// of pairs such as "cch=1a2b;".
MessageContent without_billing_header(const MessageContent& content) {
  const std::string text = content.text();
  if (!text.starts_with("x-anthropic-billing-header")) return content;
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
  History(ChatMessages& messages, ContentReader& reader) : messages_(messages), reader_(reader) {}

  void add_system(const Json& content) {
    MessageContent said;
    for (const Json& block : blocks_of(content)) {
      said.add_paragraph(without_billing_header(content_of(block)));
    }
    if (said.empty()) return;
    if (leading_system_ == messages_.size()) ++leading_system_;
    messages_.push_back({.role = ChatRole::system, .content = std::move(said)});
  }

  // Tool results become messages of their own, before the rest of the user's.
  void add_turn(ChatRole role, const Json& content) {
    ChatMessage turn{.role = role};
    std::string reasoning;
    bool gave_messages = false;
    for (const Json& block : blocks_of(content.required())) {
      const std::string type = block.is_text() ? "text" : block["type"].text();
      if (type == "thinking") {
        add_paragraph(reasoning, block["thinking"].text());
      } else if (type == "redacted_thinking" || type == "fallback") {
        reader_.omit(type, block);
      } else if (type == "tool_use" && role == ChatRole::assistant) {
        turn.calls.push_back(
            {block["id"].text(), block["name"].text(), block["input"].required_object()});
      } else if (type == "tool_result" && role == ChatRole::user) {
        add_result(block);
        gave_messages = true;
      } else if (type == "compaction") {
        gave_messages = compact(block) || gave_messages;
      } else {
        turn.content.add_paragraph(content_of(block));
      }
    }
    if (!reasoning.empty()) turn.reasoning = reasoning;
    const bool empty = turn.content.empty() && turn.calls.empty() && !turn.reasoning;
    if (!gave_messages || !empty) messages_.push_back(std::move(turn));
  }

 private:
  static std::vector<Json> blocks_of(const Json& content) {
    return content.is_text() ? std::vector{content} : content.items();
  }

  MessageContent content_of(const Json& block) {
    const std::string type = block.is_text() ? "text" : block["type"].text_or("");
    if (type != "tool_addition" && type != "tool_removal") return reader_.part(block);
    const Json tool = block["tool"];
    const auto name = tool["definition"].otherwise(tool)["name"].optional_text();
    if (!name) return reader_.record(block);
    return type == "tool_addition" ? reader_.loaded_tool(*name) : "";
  }

  void add_result(const Json& block) {
    MessageContent said = block["is_error"].boolean_or(false) ? kToolErrorNote : "";
    for (const Json& part : blocks_of(block["content"])) said.add_paragraph(reader_.part(part));
    messages_.push_back(tool_result(block["tool_use_id"].text(), std::move(said)));
  }

  // A summary stands for all the turns before it. A compaction that failed has none.
  bool compact(const Json& block) {
    if (block["content"].unused()) {
      reader_.omit("a compaction with no readable summary", block);
      return false;
    }
    messages_.resize(leading_system_);
    MessageContent said = "[Summary of the conversation so far]\n" + block["content"].text();
    for (const Json& change : block["tool_changes"].items()) said.add_paragraph(content_of(change));
    messages_.push_back({.role = ChatRole::user, .content = std::move(said)});
    return true;
  }

  ChatMessages& messages_;
  ContentReader& reader_;
  size_t leading_system_ = 0;  // messages
};

// The request may name an effort, and so may each system message.
void read_effort(const Json& holder, Conversation& conversation) {
  const auto effort = holder["output_config"]["effort"].optional_text();
  if (effort) conversation.reasoning_effort = effort;
}

void read_messages(const Json& body, ContentReader& reader, Conversation& conversation) {
  const std::vector<Json> given = body["messages"].required().items();
  if (given.empty()) body["messages"].reject("must hold at least one message");
  const auto is_user = [](const Json& message) { return message["role"] == "user"; };
  const auto last_user = std::find_if(given.rbegin(), given.rend(), is_user);
  const Json* after_users = given.data() + (given.rend() - last_user);

  ChatMessages& messages = conversation.messages;
  History history(messages, reader);
  history.add_system(body["system"]);
  // A model that is asked to search with no tool makes the results up.
  const auto is_hosted = [](const Json& tool) { return !tool["input_schema"].present(); };
  if (conversation.tools.empty() && std::ranges::any_of(body["tools"].items(), is_hosted)) {
    history.add_system(
        "The tools that this request asked for, such as web search, are not available. Say so if "
        "you need one, and invent no results.");
  }
  for (const Json& message : given) {
    if (message["role"].require_one_of({"user", "assistant", "system"}) != "system") {
      history.add_turn(read_role(message["role"]), message["content"]);
      continue;
    }
    const bool cleared = message["clear_at"].text_or("") == "next_user_message";
    if (!cleared || &message >= after_users) history.add_system(message["content"]);
    read_effort(message, conversation);
  }
  if (messages.empty()) messages.push_back({.role = ChatRole::user});
  conversation.continue_final_message =
      messages.back().role == ChatRole::assistant && messages.back().calls.empty();
}

// A turn is all that the assistant does between two messages of the user's.
void apply_context_edits(const Json& edits, Conversation& conversation) {
  for (const Json& edit : edits.items()) {
    if (!edit["type"].text().starts_with("clear_thinking_")) {
      edit["type"].must_be("clear_thinking_20251015, as this server makes no other edits");
    }
  }
  if (edits.size() == 0) return;
  conversation.suggest_variable("preserve_thinking", true);
  const Json keep = edits.at(edits.size() - 1)["keep"];
  if (keep.present() && (keep.is_text() ? keep : keep["type"].required()) == "all") return;
  int turns_left = keep["value"].integer_or(1, 0, kLargestInt);
  bool in_turn = false;
  ChatMessages& messages = conversation.messages;
  for (auto message = messages.rbegin(); message != messages.rend(); ++message) {
    if (message->role == ChatRole::user && std::exchange(in_turn, false)) --turns_left;
    in_turn = in_turn || message->reasoning;
    if (turns_left <= 0) message->reasoning.reset();
  }
}

void read_thinking(const Json& body, const Processor& processor, ChatRequest& chat) {
  const Json thinking = body["thinking"];
  if (!thinking.present()) return;
  const std::string type =
      thinking["type"].require_one_of({"enabled", "adaptive", "between_tools", "disabled"});
  if (type == "disabled" || type == "between_tools") {
    chat.conversation.reasoning_effort = processor.disabled_thinking_effort();
    return;
  }
  chat.conversation.suggest_variable("enable_thinking", true);
  const Json field = thinking["budget_tokens"];
  const auto budget = field.optional_integer(0, kLargestInt);
  if (!budget || !processor.parses_reasoning()) return;
  if (processor.can_limit_thinking()) {
    chat.thinking_token_budget = budget;
  } else if (*budget < body["max_tokens"].integer_or(0, 0, kLargestInt) - 1) {
    field.reject("needs a model whose <think> tags are tokens; use the type adaptive");
  }
}

void refuse_unsupported(const Json& body) {
  for (const Json& field : {body["thread"]["previous_message_id"], body["resumption"]["token"]}) {
    if (field.unused()) continue;
    field.reject("is not supported, as nothing is stored; send the whole conversation");
  }
  for (const Json& field : {body["compaction"], body["output_config"]["task_budget"]}) {
    if (!field.unused()) field.reject("is not supported; leave it out");
  }
}

}  // namespace

ChatRequest read_anthropic_request(const Json& body, const Processor& processor) {
  refuse_unsupported(body);
  ChatRequest chat = read_chat_settings(body, processor.model());
  Conversation& conversation = chat.conversation;
  read_effort(body, conversation);
  ContentReader reader(processor);
  read_tools(body, reader);
  conversation.tools = reader.tools.offered();
  read_messages(body, reader, conversation);
  if (body["tool_choice"].present())
    conversation.tool_choice = read_tool_choice(body["tool_choice"]);
  apply_context_edits(body["context_management"]["edits"], conversation);
  read_thinking(body, processor, chat);
  for (const Json& stop : body["stop_sequences"].items()) {
    chat.settings.sampling.stop.push_back(stop.text());
  }
  read_flat_format(body["output_format"], chat.settings.format);
  read_flat_format(body["output_config"]["format"], chat.settings.format);
  chat.settings.n = 1;
  reader.log_omissions();
  return chat;
}

}  // namespace nybble::server
