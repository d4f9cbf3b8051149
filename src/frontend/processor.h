// Turns typed requests into the engine's: it renders the chat template, tokenizes, and says what
// grammar the answer must follow and how it is to be read.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/answer.h"
#include "frontend/chat_prompt.h"
#include "frontend/parsers.h"
#include "frontend/prompt_images.h"
#include "frontend/request.h"
#include "frontend/template_traits.h"
#include "frontend/text_model.h"
#include "ops/sampling/sampling.h"

namespace nybble {

// What is enforced of calls to tools that are not strict, when the model may choose to call.
enum class ToolStrictness : uint8_t { nothing, names, parameters };

struct ProcessorOptions {
  // Unset follows the chat template. A null format leaves its markup in the content.
  std::optional<const ReasoningFormat*> reasoning_format;
  std::optional<const CallFormat*> call_format;
  ToolStrictness tool_strictness = ToolStrictness::nothing;
  bool joins_parts = false;  // with newlines, whatever the chat template would do
  Json default_variables;    // for the template
  std::map<std::string, std::string> effort_map;  // from a request's effort to the template's
  std::optional<std::string> disabled_thinking_effort;
  Json generation_config;  // replaces the checkpoint's, but for its end tokens
  Json generation_overrides;
  int max_logprobs = kMaxTopLogprobs;
  ImageInputOptions images;
};

// A prompt leaves no room for an answer.
class ContextOverflow : public Error {
 public:
  ContextOverflow(size_t at_least, int max_model_len);
  size_t at_least() const { return at_least_; }  // tokens in the prompt

 private:
  size_t at_least_;
};

struct PreparedRequest {
  std::vector<Request> prompts;  // valid, but without their grammar
  std::vector<bool> truncated;   // by prompt
  int n = 1;
  AnswerFormat answer;
  std::optional<std::string> prompt_text;  // of a chat that asks for it

  // A grammar that is still to be compiled, by Processor::await_grammar.
  std::optional<GrammarSpec> new_grammar;
  std::string grammar_field;

  // `n` requests for each prompt, each with the next seed.
  std::vector<Request> choices() const;
};

// `params` with the values that `defaults` has.
SamplingParams default_sampling(const GenerationDefaults& defaults, SamplingParams params = {});

// Every method may be called from any thread, and throws an Error for a bad request.
class Processor {
 public:
  explicit Processor(TextModel model, const ProcessorOptions& options = {});

  // The same with another chat template, from its Jinja source.
  Processor with_template(const std::string& source) const;
  // The same for a client that must not learn, by timing, which text or images others have sent.
  Processor for_client(size_t client) const;

  // With the options' sampling defaults.
  const TextModel& model() const { return model_; }
  const std::string& part_separator() const { return traits_.part_separator; }
  bool parses_reasoning() const { return parsers_.reasoning != nullptr; }
  const ReasoningFormat* reasoning_format() const { return parsers_.reasoning; }
  const CallFormat* call_format() const { return parsers_.calls; }
  const Json& default_variables() const { return options_.default_variables; }
  // Whether thinking_token_budget can be enforced.
  bool can_limit_thinking() const;
  // The effort that stands for no thinking, or for as little as the template allows.
  std::string disabled_thinking_effort() const;

  // Neither waits for a grammar. Both wait for their images, as tokenize() does.
  PreparedRequest prepare(const ChatRequest& chat) const;
  PreparedRequest prepare(const CompletionRequest& completion) const;
  // May take seconds, if there is a new one. Throws Unavailable for want of time or memory.
  void await_grammar(PreparedRequest& request) const;

  // The prompt, which need not fit the context. With `max_tokens`, the oldest turns are dropped
  // until it has no more.
  std::vector<Token> tokenize(Conversation conversation, bool add_special_tokens,
                              std::optional<size_t> max_tokens = {}) const;
  // What the template writes, with one placeholder for each image. No image is read.
  MarkedText render(Conversation conversation) const;

  // From now on, whatever waits for a grammar or an image gives up.
  void interrupt() const;

 private:
  PromptStyle style() const;
  // Without `images`, none is loaded.
  RenderedChat render(Conversation conversation, PromptImages* images,
                      std::optional<size_t> max_tokens, const KnownPassages& known = {}) const;
  void add_prompt(Request request, PromptTokens prompt, PromptImages& images,
                  const GenerationSettings& settings, bool added_special_tokens,
                  PreparedRequest& prepared) const;
  void set_grammar(std::optional<GrammarSpec> spec, const OutputFormat& format,
                   PreparedRequest& prepared) const;
  void set_reasoning(const ChatRequest& chat, std::string_view prompt, Request& request) const;

  TextModel model_;
  ProcessorOptions options_;
  std::shared_ptr<ImageLoader> image_loader_;
  std::string client_salt_;
  TemplateTraits traits_;
  Parsers parsers_;
  std::optional<Thinking> thinking_;  // if the reasoning's tags are tokens
};

}  // namespace nybble
