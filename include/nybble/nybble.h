// Nybble as a library. Link it with find_package(nybble) and the target nybble::nybble.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {
inline namespace v1 {

// What is unset comes from the checkpoint's generation_config.json, or else is neutral.
struct Sampling {
  std::optional<float> temperature{};  // 0 is greedy
  std::optional<float> top_p{};
  std::optional<int> top_k{};
  std::optional<int> max_tokens{};  // unset runs to the end of the context
  std::optional<int64_t> seed{};
  std::vector<std::string> stop{};
};

struct Message {
  std::string role;  // system, user or assistant
  std::string content;
};

struct Completion {
  std::string text;
  std::vector<int32_t> tokens;
  bool truncated = false;  // by max_tokens or by the end of the context
};

// Gets the text as it comes, in whole characters, on the caller's thread. To cancel, throw.
using OnText = std::function<void(std::string_view text)>;

// A loaded model. Calls from several threads run in one batch. Failures throw a std::runtime_error
// whose message names the thing, the value and the remedy.
class LLM {
 public:
  // `model` is a folder or a Hugging Face id. `flags` are those of the command line, such as
  // {"--max-model-len", "32K"}.
  explicit LLM(const std::string& model, const std::vector<std::string>& flags = {});
  LLM(LLM&& other) noexcept;
  LLM& operator=(LLM&& other) noexcept;
  ~LLM();

  // Continues the text.
  Completion generate(std::string_view prompt, const Sampling& sampling = {},
                      const OnText& on_text = {});
  // Writes the assistant's next message.
  Completion chat(const std::vector<Message>& messages, const Sampling& sampling = {},
                  const OnText& on_text = {});

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace v1
}  // namespace nybble
