#include "text/chat_template.h"

#include <nlohmann/json.hpp>

#include "checkpoint/files.h"
#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/limits.h"
#include "text/jinja/parser.h"
#include "text/text_files.h"
#include "text/utf8.h"

namespace nybble {
namespace {

using jinja::Value;

Value to_value(const nlohmann::ordered_json& json, int depth) {
  if (depth > jinja::kMaxValueDepth) {
    fail("the chat template's input nests deeper than {} levels", jinja::kMaxValueDepth);
  }
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_unsigned()) return jinja::Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return jinja::Integer{json.get<int64_t>()};
  if (json.is_number_float()) return json.get<double>();
  if (json.is_string()) return to_valid_utf8(json.get_ref<const std::string&>());
  if (json.is_array()) {
    jinja::Items items;
    for (const auto& item : json) items.push_back(to_value(item, depth + 1));
    return items;
  }
  if (!json.is_object()) return Value::none();
  jinja::Entries entries;
  for (const auto& [key, item] : json.items()) {
    entries.emplace_back(to_valid_utf8(key), to_value(item, depth + 1));
  }
  return entries;
}

// A token is written as its text, or as an object with the text under "content".
std::string text_of_token(const nlohmann::json& token) {
  const nlohmann::json& text = token.is_object() ? member(token, "content") : token;
  return text.is_string() ? text.get<std::string>() : "";
}

// "chat_template" is one template, or a list of {name, template}.
std::optional<std::string> template_in(const std::filesystem::path& file) {
  const nlohmann::json config = read_optional_object(file);
  const nlohmann::json& entry = member(config, "chat_template");
  if (entry.is_null()) return std::nullopt;
  if (entry.is_string()) return entry.get<std::string>();
  for (const nlohmann::json& named : entry) {
    const nlohmann::json& source = member(named, "template");
    if (member(named, "name") == "default" && source.is_string()) return source.get<std::string>();
  }
  fail("chat_template in {} is neither a string nor a list with one named 'default'",
       file.string());
}

}  // namespace

SpecialTokens read_special_tokens(const std::filesystem::path& folder) {
  const nlohmann::json config = read_optional_object(folder / "tokenizer_config.json");
  const nlohmann::json map = read_optional_object(folder / "special_tokens_map.json");
  const auto read = [&](const char* key) {
    const std::string text = text_of_token(member(config, key));
    return text.empty() ? text_of_token(member(map, key)) : text;
  };
  return {read("bos_token"), read("eos_token"), read("pad_token"), read("unk_token")};
}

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
    if (!text.empty()) parts->defaults.emplace_back(name, to_valid_utf8(text));
  };
  define("bos_token", special_tokens.bos);
  define("eos_token", special_tokens.eos);
  define("pad_token", special_tokens.pad);
  define("unk_token", special_tokens.unk);
  parts_ = std::move(parts);
}

ChatTemplate::~ChatTemplate() = default;

std::string ChatTemplate::render(const nlohmann::ordered_json& variables) const {
  const Value given = to_value(variables, 0);
  jinja::Entries all = parts_->defaults;
  all.insert(all.end(), given.entries().begin(), given.entries().end());
  int line = 1;
  try {
    return jinja::render(parts_->statements, all, line);
  } catch (const jinja::Refusal& refusal) {
    fail("the chat template refuses this conversation: {}", refusal.message);
  } catch (const Error& error) {
    fail("the chat template fails on this conversation, line {}: {}", line, error.what());
  }
}

}  // namespace nybble
