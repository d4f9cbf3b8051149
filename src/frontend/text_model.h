// What a checkpoint says about text: its tokenizer, its chat template and its sampling defaults.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "engine/engine.h"
#include "text/chat_template.h"
#include "text/grammar.h"
#include "text/tokenizer.h"

namespace nybble {

struct TextOptions {
  std::string tokenizer;           // a folder or a Hub id, where it is not the model's own
  std::string tokenizer_revision;  // empty takes the model's, or "main" of another id
  std::string chat_template;       // Jinja source that replaces the checkpoint's
};

// Holds about four million tokens of code, with their text.
inline constexpr size_t kPassageCacheBytes = size_t{32} << 20;

struct TextModel {
  std::shared_ptr<const Tokenizer> tokenizer;         // null only with dummy weights
  std::shared_ptr<const ChatTemplate> chat_template;  // null when the checkpoint has none
  std::shared_ptr<const GrammarCompiler> grammars;    // null without a tokenizer
  SpecialTokens special_tokens;
  GenerationDefaults defaults;
  int vocab = 0;
  int max_model_len = 0;
  std::optional<ImageProcessing> images;  // if a tower is loaded
  std::shared_ptr<PassageCache> passages = std::make_shared<PassageCache>(kPassageCacheBytes);

  // As a chat template spells it. Empty without a tower, or without a tokenizer that has it.
  std::string image_placeholder() const;
  // Throws when there is none.
  const Tokenizer& required_tokenizer() const;
};

// The folder that `text` names for the tokenizer, or an empty path for the model's own.
std::filesystem::path other_tokenizer_folder(const EngineOptions& options, const TextOptions& text);

// Checks that it suits a model of `vocab` tokens. Null if dummy weights come without one.
std::shared_ptr<const Tokenizer> load_tokenizer(const EngineOptions& options,
                                                const TextOptions& text,
                                                const std::filesystem::path& folder, int vocab);

// Fills `model` while the engine starts. The engine must not outlive it.
std::unique_ptr<Engine> start_engine(EngineOptions options, const TextOptions& text,
                                     TextModel& model);

}  // namespace nybble
