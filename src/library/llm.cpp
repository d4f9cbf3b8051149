#include <nlohmann/json.hpp>

#include <cmath>
#include <utility>

#include "library/offline.h"
#include "nybble/nybble.h"
#include "server/json.h"

namespace nybble {
inline namespace v1 {

using server::Json;

class LLM::Impl {
 public:
  explicit Impl(const std::vector<std::string>& arguments) : model_(arguments) {}

  Completion complete(Json body, const Sampling& sampling, const OnText& on_text) {
    const auto set = [&](const char* name, const auto& value) {
      if (!value) return;
      // JSON would write it as null, which asks for the default.
      if (!std::isfinite(*value)) fail("{} must be a finite number, not {}", name, *value);
      body[name] = *value;
    };
    set("temperature", sampling.temperature);
    set("top_p", sampling.top_p);
    set("top_k", sampling.top_k);
    set("max_tokens",
        sampling.max_tokens ? sampling.max_tokens : model_.model().defaults.max_new_tokens);
    set("seed", sampling.seed);
    body["stop"] = sampling.stop;

    const std::string text = server::json_text(body);
    RequestOutput answer = std::move(model_.generate({&text, 1}, {.text = on_text})[0].choices[0]);
    return {std::move(answer.text), std::move(answer.tokens),
            answer.finish == FinishReason::length};
  }

 private:
  library::OfflineModel model_;
};

LLM::LLM(const std::string& model, const std::vector<std::string>& flags) {
  std::vector<std::string> arguments = {"--model=" + model};
  arguments.insert(arguments.end(), flags.begin(), flags.end());
  impl_ = std::make_unique<Impl>(arguments);
}

LLM::LLM(LLM&& other) noexcept = default;
LLM& LLM::operator=(LLM&& other) noexcept = default;
LLM::~LLM() = default;

Completion LLM::generate(std::string_view prompt, const Sampling& sampling, const OnText& on_text) {
  return impl_->complete({{"prompt", prompt}}, sampling, on_text);
}

Completion LLM::chat(const std::vector<Message>& messages, const Sampling& sampling,
                     const OnText& on_text) {
  Json list = Json::array();
  for (const auto& [role, content] : messages)
    list.push_back({{"role", role}, {"content", content}});
  return impl_->complete({{"messages", std::move(list)}}, sampling, on_text);
}

}  // namespace v1
}  // namespace nybble
