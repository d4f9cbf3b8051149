#include "nybble/nybble.h"
#include "options/engine_flags.h"

namespace nybble {
inline namespace v1 {

class LLM::Impl {
 public:
  explicit Impl(const PipelineOptions& options) : pipeline_(options) {}

  // `request` is a ChatRequest or a CompletionRequest.
  Completion complete(auto request, const Sampling& sampling, const OnText& on_text) {
    const Processor& processor = pipeline_.processor();
    const GenerationDefaults& defaults = processor.model().defaults;
    SamplingParams params = default_sampling(
        {.temperature = sampling.temperature, .top_p = sampling.top_p, .top_k = sampling.top_k},
        default_sampling(defaults));
    params.max_tokens = sampling.max_tokens;
    if (sampling.seed != -1) params.seed = sampling.seed;  // As in vLLM, -1 asks for none.
    params.stop = sampling.stop;
    request.settings = {.sampling = std::move(params),
                        .default_max_tokens = defaults.max_new_tokens,
                        .fit_max_tokens = true};
    const auto prepare = [&](size_t /*index*/) { return processor.prepare(request); };
    RequestOutput answer =
        std::move(pipeline_.generate(1, prepare, {.text = on_text})[0].choices[0]);
    return {std::move(answer.text), std::move(answer.tokens),
            answer.finish == FinishReason::length};
  }

 private:
  Pipeline pipeline_;
};

LLM::LLM(const std::string& model, const std::vector<std::string>& flags)
    : impl_(
          std::make_unique<Impl>(library_options(std::vector<Keyword>{{"model", model}}, flags))) {}

LLM::LLM(LLM&& other) noexcept = default;
LLM& LLM::operator=(LLM&& other) noexcept = default;
LLM::~LLM() = default;

Completion LLM::generate(std::string_view prompt, const Sampling& sampling, const OnText& on_text) {
  return impl_->complete(CompletionRequest{.prompts = {std::string(prompt)}}, sampling, on_text);
}

Completion LLM::chat(const std::vector<Message>& messages, const Sampling& sampling,
                     const OnText& on_text) {
  ChatRequest request;
  ChatMessages& turns = request.conversation.messages;
  for (const auto& [role, content] : messages) {
    const Json name = Json(role).named(format_text("messages[{}].role", turns.size()));
    turns.push_back({.role = read_role(name), .content = content});
  }
  return impl_->complete(std::move(request), sampling, on_text);
}

}  // namespace v1
}  // namespace nybble
