#include "frontend/processor.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "base/blanks.h"
#include "checkpoint/config_files.h"
#include "engine/validation.h"
#include "frontend/infill.h"
#include "frontend/tool_rules.h"
#include "text/isolated.h"
#include "text/reply/channel_format.h"

namespace nybble {
namespace {

// Dividing by less could overflow, and picks the greedy token anyway.
constexpr float kMinTemperature = 1e-5F;

// The engine has taken its end tokens from the checkpoint by now.
void apply_generation_config(const Json& config, GenerationDefaults& defaults) {
  read_generation_config(config, defaults);
  const Json ids = config["eos_token_id"];
  if (!ids.present()) return;
  for (const Json& id : ids.is_array() ? ids.items() : std::vector{ids}) {
    if (std::ranges::count(defaults.end_tokens, id.integer(INT_MIN, INT_MAX)) > 0) continue;
    id.refuse(
        "which a flag cannot make an end token; add it to the checkpoint's own "
        "generation_config.json, or send it in stop_token_ids");
  }
}

// Gives `encode` the count of tokens at which it may give up. Up to there the count in the error
// is exact, as agents compact by it.
template <class Encode>
std::vector<Token> encode_within_limit(const TextModel& model, bool will_be_cut,
                                       const Encode& encode) {
  const size_t limit = std::max(size_t{1} << 16, 2 * static_cast<size_t>(model.max_model_len));
  try {
    return encode(model.required_tokenizer(), will_be_cut ? SIZE_MAX : limit);
  } catch (const TooManyTokens& error) {
    throw ContextOverflow(error.at_least(), model.max_model_len);
  }
}

// Only the turn that the model is to write counts: a user's text may hold the tags too.
Reasoning reasoning_after(std::string_view prompt, const Conversation& conversation,
                          const ReasoningFormat& format) {
  const bool continues = conversation.continue_final_message;
  if (format.channels != nullptr) return continues ? Reasoning::closed : Reasoning::possible;
  if (trimmed(prompt).ends_with(format_text("{}{}", format.open, format.label)))
    return Reasoning::begun;
  if (trimmed(prompt).ends_with(format.close) && !format.reopens) return Reasoning::closed;
  if (!continues) return Reasoning::possible;
  const std::string turn = conversation.messages.back().content.text();
  const size_t open = turn.rfind(format.open);
  const bool begun =
      open != std::string::npos && turn.find(format.close, open) == std::string::npos;
  return begun ? Reasoning::begun : Reasoning::none;
}

std::optional<Thinking> thinking_tokens(const ReasoningFormat& format, const Tokenizer& tokenizer) {
  const ChannelFormat* channels = format.channels;
  std::optional<Token> open = tokenizer.find(format.open);
  const std::optional<Token> close =
      tokenizer.find(channels != nullptr ? channels->close : format.close);
  if (channels != nullptr) {
    const std::vector<Token> header = tokenizer.encode(channels->reasoning, false);
    const std::vector<Token> other = tokenizer.encode(channels->answer.front(), false);
    const auto first_own = std::ranges::mismatch(header, other).in1;
    open = first_own != header.end() ? *first_own : close;
  }
  if (!open || !close) return std::nullopt;
  return Thinking{.open = *open, .close = *close};
}

void check_total(size_t count, size_t limit, const char* things) {
  if (count <= limit) return;
  fail("the request's prompts and n make {} {}, and the limit is {}; split it", count, things,
       limit);
}

}  // namespace

// Clients look for the phrases of the engine's message.
ContextOverflow::ContextOverflow(size_t at_least, int max_model_len)
    : Error(format_text("This model's maximum context length is {} tokens, and the prompt "
                        "contains at least {} input tokens. Shorten the prompt.",
                        max_model_len, at_least)),
      at_least_(at_least) {}

std::vector<Request> PreparedRequest::choices() const {
  std::vector<Request> choices;
  for (const Request& prompt : prompts) {
    for (int sample = 0; sample < n; ++sample) {
      Request& choice = choices.emplace_back(prompt);
      choice.grammar = answer.grammar;
      if (choice.params.seed) *choice.params.seed += sample;
    }
  }
  return choices;
}

SamplingParams default_sampling(const GenerationDefaults& defaults, SamplingParams params) {
  params.temperature = defaults.temperature.value_or(params.temperature);
  params.top_p = defaults.top_p.value_or(params.top_p);
  params.top_k = defaults.top_k.value_or(params.top_k);
  params.min_p = defaults.min_p.value_or(params.min_p);
  params.repetition_penalty = defaults.repetition_penalty.value_or(params.repetition_penalty);
  params.presence_penalty = defaults.presence_penalty.value_or(params.presence_penalty);
  params.frequency_penalty = defaults.frequency_penalty.value_or(params.frequency_penalty);
  params.skip_special_tokens = defaults.skip_special_tokens.value_or(params.skip_special_tokens);
  return params;
}

Processor::Processor(TextModel model, const ProcessorOptions& options)
    : model_(std::move(model)),
      options_(options),
      image_loader_(std::make_shared<ImageLoader>(options.images)) {
  GenerationDefaults& defaults = model_.defaults;
  if (options.generation_config.present()) defaults = {.end_tokens = defaults.end_tokens};
  apply_generation_config(options.generation_config, defaults);
  apply_generation_config(options.generation_overrides, defaults);
  if (model_.chat_template == nullptr) return;
  const std::string& source = model_.chat_template->source();
  traits_ =
      probe_template(*model_.chat_template, options.default_variables, model_.image_placeholder());
  if (options.joins_parts) traits_.part_separator = "\n";
  parsers_ =
      choose_parsers(options.reasoning_format, options.call_format, source, model_.tokenizer.get());
  if (parses_reasoning() && model_.tokenizer != nullptr) {
    thinking_ = thinking_tokens(*parsers_.reasoning, *model_.tokenizer);
  }
}

Processor Processor::with_template(const std::string& source) const {
  TextModel model = model_;
  model.chat_template = load_chat_template(source, model.special_tokens);
  Processor other(std::move(model), options_);
  other.image_loader_ = image_loader_;
  other.client_salt_ = client_salt_;
  return other;
}

Processor Processor::for_client(size_t client) const {
  Processor other = *this;
  other.client_salt_ = format_text("{}:", client);
  return other;
}

bool Processor::can_limit_thinking() const { return thinking_.has_value(); }

std::string Processor::disabled_thinking_effort() const {
  return options_.disabled_thinking_effort.value_or(traits_.can_stop_thinking ? "none" : "low");
}

PromptStyle Processor::style() const {
  if (model_.chat_template == nullptr) {
    fail("the model has no chat template; give one with --chat-template, or use /v1/completions");
  }
  return {*model_.chat_template, traits_, options_.default_variables, model_.image_placeholder()};
}

RenderedChat Processor::render(Conversation conversation, PromptImages* images,
                               std::optional<size_t> max_tokens, const KnownPassages& known) const {
  const PromptStyle prompt_style = style();
  if (auto& effort = conversation.reasoning_effort;
      effort && options_.effort_map.contains(*effort)) {
    effort = options_.effort_map.at(*effort);
  }
  keep_showable_images(conversation.messages, prompt_style);
  if (images != nullptr) images->load(conversation);
  const auto fits = [&](const RenderedChat& chat) {
    if (!max_tokens) return true;
    try {
      auto tokens = model_.required_tokenizer().encode_chat(chat.prompt, false, *max_tokens, known);
      return images->expand(std::move(tokens), chat.images).tokens.size() <= max_tokens;
    } catch (const TooManyTokens&) {
      return false;
    }
  };
  return render_conversation(std::move(conversation), prompt_style, fits);
}

MarkedText Processor::render(Conversation conversation) const {
  return render(std::move(conversation), nullptr, {}).prompt;
}

std::vector<Token> Processor::tokenize(Conversation conversation, bool add_special_tokens,
                                       std::optional<size_t> max_tokens) const {
  const Tokenizer& tokenizer = model_.required_tokenizer();
  PromptImages images(model_, *image_loader_, conversation.image_overrides, client_salt_);
  const RenderedChat chat = render(std::move(conversation), &images, max_tokens);
  PromptTokens prompt = images.expand(
      tokenizer.encode_chat(chat.prompt, add_special_tokens, kMaxCountedTokens), chat.images);
  if (max_tokens) prompt.truncate(static_cast<int64_t>(*max_tokens));
  return std::move(prompt.tokens);
}

void Processor::interrupt() const {
  if (model_.grammars) model_.grammars->interrupt();
  image_loader_->interrupt();
}

PreparedRequest Processor::prepare(const ChatRequest& chat) const {
  const GenerationSettings& settings = chat.settings;
  const ToolChoice& choice = chat.conversation.tool_choice;
  const std::string owner = client_salt_ + settings.cache_salt;
  const KnownPassages known{model_.passages.get(), owner};
  PromptImages images(model_, *image_loader_, chat.conversation.image_overrides, owner);
  const RenderedChat rendered = render(chat.conversation, &images, chat.max_prompt_tokens, known);
  const Tokenizer& tokenizer = model_.required_tokenizer();
  ToolRules rules =
      tool_rules(chat.conversation, settings.format, parsers_.calls, options_.tool_strictness);

  Request request{.params = settings.sampling};
  set_reasoning(chat, rendered.prompt.text(), request);
  const CallFormat* calls = rules.reply.calls;
  if (request.thinking && calls != nullptr && !settings.format.excludes_calls &&
      parsers_.channels() == nullptr && calls->before_name.starts_with(calls->open_tag)) {
    request.thinking->call_open = tokenizer.find(calls->open_tag);
  }
  PreparedRequest prepared{
      .answer = {.reply = std::move(rules.reply),
                 .reasoning = request.reasoning != Reasoning::none ? parsers_.reasoning : nullptr,
                 .include_reasoning = chat.include_reasoning,
                 .single_call = !choice.parallel},
      .grammar_field = rules.field};
  for (const std::string_view tag : prepared.answer.tags()) {
    if (!tokenizer.is_special(tokenizer.find(tag).value_or(-1))) continue;
    if (std::exchange(request.params.skip_special_tokens, false)) {
      prepared.answer.hides_special_tokens = &tokenizer;
    }
  }
  if (rules.grammar && parsers_.channels() != nullptr) {
    rules.grammar->channels = parsers_.channels();
    rules.grammar->mid_answer = request.reasoning == Reasoning::closed;
  }
  set_grammar(std::move(rules.grammar), settings.format, prepared);

  const bool add_special_tokens = settings.add_special_tokens.value_or(false);
  const auto encode = [&](const Tokenizer& own, size_t limit) {
    return own.encode_chat(rendered.prompt, add_special_tokens, limit, known);
  };
  const bool will_be_cut = chat.max_prompt_tokens || settings.truncate_prompt_tokens;
  PromptTokens prompt =
      images.expand(encode_within_limit(model_, will_be_cut, encode), rendered.images);
  if (chat.max_prompt_tokens) prompt.truncate(static_cast<int64_t>(*chat.max_prompt_tokens));
  if (chat.return_prompt_text) prepared.prompt_text = tokenizer.decode(prompt.tokens, false);
  add_prompt(std::move(request), std::move(prompt), images, settings, add_special_tokens, prepared);
  check_total(prepared.prompts[0].prompt.size() * settings.n, kMaxRequestTokens, "prompt tokens");
  return prepared;
}

PreparedRequest Processor::prepare(const CompletionRequest& completion) const {
  const GenerationSettings& settings = completion.settings;
  const bool add_special_tokens = settings.add_special_tokens.value_or(true);
  check_total(completion.prompts.size() * settings.n, kMaxChoices, "choices");
  PreparedRequest prepared{.grammar_field = settings.format.field};
  set_grammar(settings.format.grammar, settings.format, prepared);
  PromptImages images(model_, *image_loader_, completion.image_overrides,
                      client_salt_ + settings.cache_salt);
  images.load(completion.images);
  Request request{.params = settings.sampling};
  std::optional<Infill> infill;
  if (completion.suffix)
    infill.emplace(completion, model_.required_tokenizer()).add_stops(request.params);
  size_t total = 0;
  for (const auto& prompt : completion.prompts) {
    const std::string* text = std::get_if<std::string>(&prompt);
    const auto encode = [&](const Tokenizer& tokenizer, size_t limit) {
      return infill ? tokenizer.encode_chat(infill->prompt(*text), add_special_tokens, limit)
                    : tokenizer.encode(*text, add_special_tokens, limit);
    };
    const bool will_be_cut = settings.truncate_prompt_tokens.has_value();
    std::vector<Token> tokens = text != nullptr ? encode_within_limit(model_, will_be_cut, encode)
                                                : std::get<std::vector<Token>>(prompt);
    if (tokens.empty()) {
      reject_field(completion.prompts.size() > 1
                       ? format_text("prompt[{}]", prepared.prompts.size())
                       : "prompt",
                   "is empty; it needs at least one token");
    }
    add_prompt(request, images.expand(std::move(tokens), completion.images), images, settings,
               text != nullptr && add_special_tokens, prepared);
    total += prepared.prompts.back().prompt.size() * settings.n;
  }
  check_total(total, kMaxRequestTokens, "prompt tokens");
  return prepared;
}

// Fits the prompt and its answer to the context, and validates the result.
void Processor::add_prompt(Request request, PromptTokens prompt, PromptImages& images,
                           const GenerationSettings& settings, bool added_special_tokens,
                           PreparedRequest& prepared) const {
  SamplingParams& params = request.params;
  const int context = model_.max_model_len;
  int64_t kept = settings.truncate_prompt_tokens.value_or(INT_MAX);
  if (kept == -1) kept = std::max(context - params.max_tokens.value_or(1), 1);
  if (prepared.truncated.emplace_back(std::ssize(prompt.tokens) > kept)) {
    prompt.truncate(
        kept, settings.truncate_right,
        added_special_tokens ? model_.tokenizer->encode("", true) : std::vector<Token>());
  }
  // A longer prompt is refused below, and its images need no pixels for that.
  if (std::ssize(prompt.tokens) <= context) request.images = images.spans(prompt);
  request.prompt = std::move(prompt.tokens);

  const auto room = static_cast<int>(context - std::ssize(request.prompt));
  if (settings.fit_max_tokens && room < std::min(params.max_tokens.value_or(1), 1)) {
    throw ContextOverflow(request.prompt.size(), context);
  }
  if (settings.fit_max_tokens && params.max_tokens > room) params.max_tokens = room;
  if (!params.max_tokens && settings.default_max_tokens && room > 0) {
    const int wanted = std::max(*settings.default_max_tokens, params.min_tokens);
    params.max_tokens = std::min(wanted, room);
  }
  if (params.temperature >= 0 && params.temperature < kMinTemperature) params.temperature = 0;
  request.cache_salt = settings.cache_salt;
  validate_request(request, model_.vocab, context);
  validate_images(request, model_.images);
  const int logprobs = std::max(params.logprobs, params.prompt_logprobs).value_or(0);
  if (logprobs > options_.max_logprobs) {
    fail("the request asks for {} logprobs a token, and --max-logprobs is {}; ask for fewer",
         logprobs, options_.max_logprobs);
  }
  prepared.prompts.push_back(std::move(request));
  prepared.n = settings.n;
}

void Processor::set_reasoning(const ChatRequest& chat, std::string_view prompt,
                              Request& request) const {
  if (chat.thinking_token_budget && !can_limit_thinking()) {
    reject_field("thinking_token_budget",
                 "needs a reasoning parser, and a model whose <think> tags are tokens");
  }
  if (!parses_reasoning()) return;
  request.reasoning_format = parsers_.reasoning;
  request.reasoning = reasoning_after(prompt, chat.conversation, *parsers_.reasoning);
  const bool begun = request.reasoning == Reasoning::begun;
  if (begun || request.reasoning == Reasoning::possible || parsers_.channels() != nullptr) {
    request.thinking = thinking_;
  }
  if (!request.thinking) return;
  request.thinking->begun = begun;
  request.thinking->budget = chat.thinking_token_budget;
}

void Processor::set_grammar(std::optional<GrammarSpec> spec, const OutputFormat& format,
                            PreparedRequest& prepared) const {
  if (!spec) return;
  if (model_.grammars == nullptr) {
    reject_field(prepared.grammar_field, "needs a tokenizer; name one with --tokenizer");
  }
  spec->whitespace_pattern = format.whitespace_pattern;
  spec->fixed_whitespace = format.fixed_whitespace;
  prepared.answer.grammar = model_.grammars->find(*spec);
  if (prepared.answer.grammar == nullptr) prepared.new_grammar = std::move(spec);
}

void Processor::await_grammar(PreparedRequest& request) const {
  if (!request.new_grammar) return;
  try {
    request.answer.grammar = model_.grammars->compile(*request.new_grammar);
    request.new_grammar.reset();
  } catch (const Unavailable& error) {
    throw Unavailable(format_text("{} was not compiled: {}; try again shortly",
                                  request.grammar_field, error.what()));
  } catch (const Error& error) {
    reject_field(request.grammar_field, format_text("cannot be enforced: {}", error.what()));
  }
}

}  // namespace nybble
