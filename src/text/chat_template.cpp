#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/json.h"
#include "base/text_file.h"
#include "text/jinja/builtins.h"
#include "text/jinja/limits.h"
#include "text/jinja/syntax.h"
#include "text/utf8.h"

namespace nybble {
namespace {

using jinja::Value;

// Templates build tokens from roles, as in '<|' + role + '|>'.
bool is_role(const std::string& key, const JsonTree& value, int depth) {
  constexpr int kMessageDepth = 2;
  return depth == kMessageDepth && key == "role" &&
         (value == "system" || value == "user" || value == "assistant" || value == "tool");
}

Value to_value(const JsonTree& json, bool trusted, int depth) {
  if (depth > jinja::kMaxValueDepth) {
    fail("the chat template's input nests deeper than {} levels", jinja::kMaxValueDepth);
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return jinja::Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return jinja::Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_binary()) {
    return Value::long_integer({json.get_binary().begin(), json.get_binary().end()});
  }
  if (json.is_string()) {
    return MarkedText(to_valid_utf8(json.get_ref<const std::string&>()), trusted);
  }
  if (json.is_array()) {
    jinja::Items items;
    for (const auto& item : json) items.push_back(to_value(item, trusted, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  jinja::Entries entries;
  for (const auto& [key, item] : json.items()) {
    entries.emplace_back(to_valid_utf8(key),
                         to_value(item, trusted || is_role(key, item, depth), depth + 1));
  }
  return entries;
}

// "chat_template" is one template, or a list of {name, template}.
std::optional<std::string> template_in(const Json& config, const std::string& name) {
  const Json entry = config.is_object() ? config["chat_template"] : Json();
  if (!entry.present() || entry.is_text()) return entry.optional_text();
  for (const Json& named : entry.is_array() ? entry.items() : std::vector<Json>()) {
    const bool is_default = named.is_object() && named["name"] == "default";
    if (is_default && named["template"].is_text()) return named["template"].text();
  }
  fail("chat_template in {} is neither a string nor a list with one named 'default'", name);
}

std::optional<std::string> template_in(const std::filesystem::path& file) {
  return template_in(Json::read_if_exists(file), file.string());
}

// Nothing if the template fails: it may only want other variables, and says so in each request.
std::optional<bool> shows_user_text(const ChatTemplate& chat_template, bool as_list) {
  constexpr const char* kText = "5550123";
  const Json part = {{"type", "text"}, {"text", kText}};
  const Json message = {{"role", "user"}, {"content", as_list ? Json(std::vector{part}) : kText}};
  try {
    const std::string prompt = chat_template.render(
        Json{{"messages", std::vector{message}}, {"add_generation_prompt", true}}.tree());
    return prompt.find(kText) != std::string::npos;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<std::string> read_chat_template(const std::filesystem::path& folder) {
  const std::filesystem::path own_file = folder / "chat_template.jinja";
  if (exists_unless_broken(own_file)) return read_text_file(own_file);
  if (auto source = template_in(folder / "chat_template.json")) return source;
  return template_in(folder / "tokenizer_config.json");
}

struct ChatTemplate::Parts {
  jinja::Block statements;
  jinja::Entries defaults;  // the variables that transformers always passes
};

ChatTemplate::ChatTemplate(std::string_view source, const SpecialTokens& special_tokens)
    : source_(to_valid_utf8(source)), special_tokens_(special_tokens) {
  auto parts = std::make_unique<Parts>();
  int line = 1;
  try {
    parts->statements = jinja::parse(source_, line);
  } catch (const Error& error) {
    fail("cannot read the chat template, line {}: {}", line, error.what());
  }
  parts->defaults = {{"tools", Value::none()}, {"documents", Value::none()}};
  const auto define = [&](const char* name, const std::string& text) {
    if (!text.empty()) parts->defaults.emplace_back(name, Value::trusted(to_valid_utf8(text)));
  };
  define("bos_token", special_tokens.bos);
  define("eos_token", special_tokens.eos);
  define("pad_token", special_tokens.pad);
  define("unk_token", special_tokens.unk);
  parts_ = std::move(parts);
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const JsonTree& variables) const {
  return render_marked(variables, JsonTree::object()).text();
}

MarkedText ChatTemplate::render_marked(const JsonTree& variables, const JsonTree& trusted) const {
  jinja::Entries all = parts_->defaults;
  for (const Value& given : {to_value(trusted, true, 0), to_value(variables, false, 0)}) {
    all.insert(all.end(), given.entries().begin(), given.entries().end());
  }
  int line = 1;
  try {
    return jinja::render(parts_->statements, all, line);
  } catch (const jinja::Refusal& refusal) {
    fail("the chat template refuses this conversation: {}", refusal.message);
  } catch (const Error& error) {
    fail("the chat template fails on this conversation, line {}: {}", line, error.what());
  }
}

std::unique_ptr<ChatTemplate> load_chat_template(const std::string& text,
                                                 const SpecialTokens& special_tokens) {
  const Json wrapper = Json::try_parse(text).value_or(Json());
  auto chat_template = std::make_unique<ChatTemplate>(
      template_in(wrapper, "the template's JSON").value_or(text), special_tokens);
  const std::optional<bool> shows_string = shows_user_text(*chat_template, false);
  chat_template->needs_parts_ =
      shows_string != true && shows_user_text(*chat_template, true) == true;
  if (shows_string == false && !chat_template->needs_parts_) {
    fail(
        "the chat template leaves the user's message out of the prompt; it must print the "
        "content of `messages`");
  }
  return chat_template;
}

}  // namespace nybble
