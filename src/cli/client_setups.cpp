#include "cli/client_setups.h"

#include <algorithm>
#include <cctype>

#include "base/json.h"

namespace nybble::cli {
namespace {

std::string shell_word(std::string_view text) {
  const bool plain = std::ranges::all_of(text, [](unsigned char byte) {
    return std::isalnum(byte) != 0 || std::string_view("_-./:").find(byte) != std::string::npos;
  });
  if (plain && !text.empty()) return std::string(text);
  std::string word = "'";
  for (const char byte : text) word += byte == '\'' ? R"('\'')" : std::string(1, byte);
  return word + "'";
}

// The clients do not start without some key.
std::string key_word(const ServerFacts& server) {
  return server.has_key ? format_text("\"${}\"", kKeyVariable) : "unused";
}

// Claude Code believes the context only if ANTHROPIC_MODEL is set too.
std::string claude_setup(const ServerFacts& server) {
  return format_text(R"(# Run these lines in a shell, and then claude.
export ANTHROPIC_BASE_URL={0}
export ANTHROPIC_AUTH_TOKEN={1}
export ANTHROPIC_MODEL={2}
export ANTHROPIC_DEFAULT_OPUS_MODEL={2}
export ANTHROPIC_DEFAULT_SONNET_MODEL={2}
export ANTHROPIC_DEFAULT_HAIKU_MODEL={2}
export CLAUDE_CODE_MAX_CONTEXT_TOKENS={3}
)",
                     shell_word(server.url), key_word(server), shell_word(server.model),
                     server.context);
}

// A JSON string is also a TOML string.
std::string codex_setup(const ServerFacts& server) {
  return format_text(R"(# For ~/.codex/config.toml. The first three settings go above any [table].
model = {}
model_provider = "nybble"
model_context_window = {}

[model_providers.nybble]
name = "Nybble"
base_url = {}
wire_api = "responses"
{})",
                     json_string(server.model), server.context, json_string(server.url + "/v1"),
                     server.has_key ? format_text("env_key = \"{}\"\n", kKeyVariable) : "");
}

// aider reads a model's context only from a file.
std::string aider_setup(const ServerFacts& server) {
  const std::string model = "openai/" + server.model;
  const Json metadata = {{model,
                          {{"max_input_tokens", server.context},
                           {"max_output_tokens", server.context},
                           {"input_cost_per_token", 0},
                           {"output_cost_per_token", 0},
                           {"litellm_provider", "openai"},
                           {"mode", "chat"}}}};
  return format_text(R"sh(# Run these lines in a shell, and then aider.
export OPENAI_API_BASE={}
export OPENAI_API_KEY={}
export AIDER_MODEL={}
export AIDER_MODEL_METADATA_FILE="$(mktemp)"
printf '%s\n' {} >"$AIDER_MODEL_METADATA_FILE"
)sh",
                     shell_word(server.url + "/v1"), key_word(server), shell_word(model),
                     shell_word(metadata.dump()));
}

constexpr AgentClient kAgentClients[] = {
    {"claude", claude_setup}, {"codex", codex_setup}, {"aider", aider_setup}};

}  // namespace

const AgentClient& client_named(std::string_view name) {
  for (const AgentClient& client : kAgentClients) {
    if (client.name == name) return client;
  }
  fail("must be claude, codex or aider, not '{}'", abridged(name));
}

}  // namespace nybble::cli
