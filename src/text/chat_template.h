// A checkpoint's own Jinja chat template, rendered as transformers renders it. Safe to share
// between threads.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/marked_text.h"
#include "text/tokenizer.h"

namespace nybble {

// From chat_template.jinja, chat_template.json or tokenizer_config.json.
std::optional<std::string> read_chat_template(const std::filesystem::path& folder);

class ChatTemplate {
 public:
  ChatTemplate(std::string_view source, const SpecialTokens& special_tokens);
  ~ChatTemplate();

  // `variables` is an object with messages, add_generation_prompt and any others, such as tools.
  // A binary value holds the digits of an integer that is too long for 64 bits.
  // raise_exception and the template's own mistakes throw Error.
  std::string render(const nlohmann::ordered_json& variables) const;
  // The same, with what the template wrote marked as trusted. So are the messages' roles, and the
  // strings in `trusted`: an object of further variables, which `variables` may override.
  MarkedText render_marked(const nlohmann::ordered_json& variables,
                           const nlohmann::ordered_json& trusted) const;

  const std::string& source() const { return source_; }
  const SpecialTokens& special_tokens() const { return special_tokens_; }
  // It shows a message's text only in a list of parts, as some templates for images do.
  bool needs_parts() const { return needs_parts_; }

 private:
  friend std::unique_ptr<ChatTemplate> load_chat_template(const std::string& text,
                                                          const SpecialTokens& special_tokens);

  bool needs_parts_ = false;
  std::string source_;
  SpecialTokens special_tokens_;
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

// A template to chat with, from Jinja source or from the text of a chat_template.json. Throws for
// one that leaves the user's message out of the prompt.
std::unique_ptr<ChatTemplate> load_chat_template(const std::string& text,
                                                 const SpecialTokens& special_tokens);

}  // namespace nybble
