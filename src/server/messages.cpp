#include "server/messages.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/content.h"
#include "server/fitting.h"
#include "server/prompt_tools.h"
#include "server/template_variables.h"

namespace nybble::server {
namespace {

// Appended to a message that is to be continued, to find its end in the rendered text. Whether the
// space survives shows whether the template trims.
constexpr std::string_view kEndMark = "NYBBLE_END_OF_MESSAGE ";

MarkedText cut_at_end_mark(const MarkedText& prompt) {
  std::string_view text = prompt.text();
  const size_t mark = text.rfind(kEndMark.substr(0, kEndMark.size() - 1));
  if (mark == std::string_view::npos) {
    throw ApiError(400, "continue_final_message is set, but the chat template drops that message",
                   "continue_final_message");
  }
  const bool trimmed = !text.substr(mark).starts_with(kEndMark);
  text = text.substr(0, mark);
  if (trimmed) text = text.substr(0, text.find_last_not_of(" \t\n\r\f\v") + 1);
  return prompt.part(text);
}

bool leaves_calls_to_model(const Field& choice) {
  if (!choice.present()) return true;
  if (choice.is_text()) return choice.json() == "auto";
  return choice["allowed_tools"]["mode"].text() == "auto";
}

// For a template without tools. A grammar can still make the model write a demanded call.
void describe_tools(Json& history, const Json& tools) {
  std::string text = "These tools exist:";
  for (const Json& tool : tools) text += "\n" + json_text(tool["function"]);
  if (!has_role(history.front(), "system")) {
    history.insert(history.begin(), Json{{"role", "system"}, {"content", ""}});
  }
  add_paragraph(content_of(history.front()), text);
}

// Some templates add a tool's description to a string, or look into its parameters, unchecked.
void fill_in_tools(Json& tools) {
  for (Json& tool : tools) {
    if (!tool.contains("function") || !tool["function"].is_object()) continue;
    tool["function"].emplace("description", "");
    tool["function"].emplace("parameters",
                             Json{{"type", "object"}, {"properties", Json::object()}});
  }
}

// A request's conversation, and all else that its template needs.
class Conversation {
 public:
  Conversation(const Field& body, const ServedModel& model) : model_(model) {
    if (!body["chat_template"].unused()) {
      body["chat_template"].reject("is not accepted in a request; use the flag --chat-template");
    }
    Json tools = listed_tools(body);
    Omissions omissions;
    ToolTable deferred;
    for (const Field& tool : body["tools"].items()) {
      if (is_deferred(tool)) deferred.define(tool.json(), true);
    }
    const ContentReader reader(deferred, omissions);
    history_ = read_history(body["messages"], reader, model.part_separator);
    if (model.chat_template == nullptr) {
      fail("the model has no chat template; give one with --chat-template, or use /v1/completions");
    }
    variables_ = read_template_variables(body, model);
    set_tools(body, std::move(tools));
    set_documents(body["documents"]);
    set_ending(body);
    history_ = pair_results(std::move(history_));
    omissions.log();
  }

  const Json& history() const { return history_; }

  // A template may refuse a history that the APIs allow, so plainer forms are tried in turn.
  MarkedText render(const Json& history) {
    Json& variables = variables_.given;
    const auto fitted = [&] {
      return fit_messages(history, model_.traits, !variables["tools"].is_null());
    };
    std::string refusal;
    if (auto prompt = try_render(fitted(), refusal)) return *std::move(prompt);
    fill_in_tools(variables["tools"]);
    if (auto prompt = try_render(fitted(), refusal)) return *std::move(prompt);
    if (auto prompt = try_render(with_opening_user(fitted()), refusal)) return *std::move(prompt);
    if (auto prompt = try_render(as_plain_turns(history, model_.traits), refusal)) {
      log_warning("the messages are given as plain turns, since {}", refusal);
      return *std::move(prompt);
    }
    throw ApiError(400, format_text("cannot render messages: {}", refusal), "messages");
  }

 private:
  void set_tools(const Field& body, Json tools) {
    if (!tools.is_null() && !model_.traits.tools) {
      if (leaves_calls_to_model(body["tool_choice"])) {
        body["tools"].reject(
            "cannot be offered, as the chat template has no place for them; leave them out, "
            "demand a call with tool_choice, or give another template with --chat-template");
      }
      describe_tools(history_, std::exchange(tools, nullptr));
    }
    variables_.given.emplace("tools", std::move(tools));
  }

  void set_documents(const Field& documents) {
    if (documents.size() > 0 && !model_.traits.documents) {
      documents.reject("has no place in this chat template; put their text in a message");
    }
    if (documents.size() > 0) variables_.given.emplace("documents", Json(documents.json()));
  }

  void set_ending(const Field& body) {
    continuing_ = body["continue_final_message"].boolean(false);
    const bool new_turn = body["add_generation_prompt"].boolean(!continuing_);
    if (continuing_ && new_turn) {
      body["continue_final_message"].reject("and add_generation_prompt cannot both be true");
    }
    variables_.given.emplace("add_generation_prompt", new_turn);
    if (continuing_) content_of(history_.back()) += kEndMark;
  }

  // Keeps the first reason for a failure in `refusal`.
  std::optional<MarkedText> try_render(Json messages, std::string& refusal) {
    variables_.given["messages"] = std::move(messages);
    MarkedText prompt;
    try {
      prompt = model_.chat_template->render_marked(variables_.given, variables_.trusted);
    } catch (const Error& error) {
      if (refusal.empty()) refusal = abridged(error.what(), 1000);
      return std::nullopt;
    }
    return continuing_ ? cut_at_end_mark(prompt) : std::move(prompt);
  }

  const ServedModel& model_;
  Json history_;
  TemplateVariables variables_;
  bool continuing_ = false;
};

// The messages from `first` on, after the system message and the user's last, which always stay.
Json history_from(const Json& history, size_t first) {
  size_t question = 0;
  for (size_t index = 0; index < history.size(); ++index) {
    if (has_role(history[index], "user")) question = index;
  }
  Json kept = Json::array();
  for (size_t index = 0; index < history.size(); ++index) {
    const bool stays = index == 0 && has_role(history[0], "system");
    const bool asks = index == question && has_role(history[index], "user");
    if (stays || asks || index >= first) kept.push_back(history[index]);
  }
  return kept;
}

bool fits(const MarkedText& prompt, const Tokenizer& tokenizer, size_t room) {
  try {
    return tokenizer.encode_chat(prompt, false, room).size() <= room;
  } catch (const TooManyTokens&) {
    return false;
  }
}

}  // namespace

MarkedText render_prompt(const Field& body, const ServedModel& model, std::optional<size_t> room) {
  Conversation conversation(body, model);
  const Json& history = conversation.history();
  MarkedText prompt = conversation.render(history);
  if (!room || fits(prompt, model.required_tokenizer(), *room)) return prompt;

  std::vector<size_t> starts = {0};  // A result goes with its call.
  for (size_t index = 1; index < history.size(); ++index) {
    if (has_role(history[index], "user") || has_role(history[index], "assistant")) {
      starts.push_back(index);
    }
  }
  const size_t first = *std::partition_point(starts.begin(), starts.end() - 1, [&](size_t start) {
    return !fits(conversation.render(history_from(history, start)), *model.tokenizer, *room);
  });
  const Json kept = history_from(history, first);
  log_warning("the prompt is truncated to fit the context: {} of {} messages are left out",
              history.size() - kept.size(), history.size());
  return conversation.render(kept);
}

std::string render_chat(const Field& body, const ServedModel& model) {
  return render_prompt(body, model).text();
}

std::vector<Token> tokenize_chat(const Field& body, const ServedModel& model) {
  const bool add_special_tokens = body["add_special_tokens"].boolean(false);
  return model.required_tokenizer().encode_chat(render_prompt(body, model), add_special_tokens);
}

Json prepare_messages(const Field& messages, std::string_view separator) {
  Omissions logged_before;
  return read_history(messages, ContentReader(ToolTable(), logged_before), separator);
}

std::string text_of(const Field& content, std::string_view separator) {
  Omissions logged_before;
  return ContentReader(ToolTable(), logged_before).text(content, separator);
}

}  // namespace nybble::server
