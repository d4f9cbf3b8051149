// A checkpoint's own Jinja chat template, rendered as transformers renders it. Safe to share
// between threads.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace nybble {

// From tokenizer_config.json or special_tokens_map.json. Empty where the files name none.
struct SpecialTokens {
  std::string bos;
  std::string eos;
  std::string pad;
  std::string unk;
};
SpecialTokens read_special_tokens(const std::filesystem::path& folder);

// From chat_template.jinja, chat_template.json or tokenizer_config.json.
std::optional<std::string> read_chat_template(const std::filesystem::path& folder);

class ChatTemplate {
 public:
  ChatTemplate(std::string_view source, const SpecialTokens& special_tokens);
  ~ChatTemplate();

  // `variables` is an object with messages, add_generation_prompt and any others, such as tools.
  // raise_exception and the template's own mistakes throw Error.
  std::string render(const nlohmann::ordered_json& variables) const;

  const std::string& source() const { return source_; }
  const SpecialTokens& special_tokens() const { return special_tokens_; }

 private:
  std::string source_;
  SpecialTokens special_tokens_;
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace nybble
