#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "engine/engine.h"
#include "text/grammar.h"

namespace nybble::testing {

// A checkpoint's tokenizer and grammars. It must outlive an engine that is given one of those.
struct FixtureText {
  explicit FixtureText(const std::filesystem::path& folder)
      : tokenizer(folder / "tokenizer.json") {}

  std::shared_ptr<const Grammar> compile(const Engine& engine, const GrammarSpec& spec) const {
    const EngineInfo& info = engine.info();
    if (!grammars)
      grammars.emplace(tokenizer, info.model.vocab, info.generation_defaults.end_tokens);
    return grammars->compile(spec);
  }

  Tokenizer tokenizer;
  mutable std::optional<GrammarCompiler> grammars;
};

}  // namespace nybble::testing
