#include "server/sampling_fields.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/error.h"
#include "engine/validation.h"
#include "ops/sampling/sampling.h"

namespace nybble::server {
namespace {

// Dividing by less could overflow, and picks the greedy token anyway.
constexpr float kLowestTemperature = 1e-5F;

constexpr const char* kUnsupportedFields[] = {"structural_tag",
                                              "allowed_token_ids",
                                              "bad_words",
                                              "use_beam_search",
                                              "logits_processors",
                                              "prompt_embeds",
                                              "suffix",
                                              "functions",
                                              "audio",
                                              "web_search_options",
                                              "multi_modal_data",
                                              "logprob_token_ids",
                                              "watermarking",
                                              "moderation",
                                              "vllm_xargs",
                                              "kv_transfer_params",
                                              "ec_transfer_params",
                                              "return_weight_versions"};

std::vector<std::string> read_stops(const Field& field) {
  std::vector<std::string> stops;
  if (field.is_text()) {
    if (!field.unused()) stops.push_back(field.required_text());
    return stops;
  }
  for (size_t index = 0; index < field.size(); ++index) {
    stops.push_back(field.at(index).required_text());
  }
  return stops;
}

std::map<Token, float> read_logit_bias(const Field& field, int vocab) {
  std::map<Token, float> biases;
  for (const std::string& key : field.keys()) {
    Token token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab) {
      field.reject(format_text("has the key {}, which is not a token id from 0 to {}",
                               json_string(abridged(key)), vocab - 1));
    }
    // The engine clamps it to 100 either way, as vLLM does.
    constexpr double kLargest = std::numeric_limits<float>::max();
    biases[token] = field[key].number(-kLargest, kLargest).value_or(0.0F);
  }
  return biases;
}

// Fields that pass only with a value that asks for nothing.
void refuse_unsupported_values(const Field& body) {
  const Field repetition = body["repetition_detection"];
  if (repetition["max_pattern_size"].integer(0, kLargestInt) > 0) {
    repetition.reject("is not supported; use max_tokens or a penalty");
  }
  if (body["verbosity"].text().value_or("medium") != "medium") {
    body["verbosity"].reject("is not supported; ask for a length in the prompt");
  }
  const Field modalities = body["modalities"];
  for (size_t index = 0; index < modalities.size(); ++index) {
    if (modalities.at(index).required_text() != "text") modalities.at(index).must_be("text");
  }
  const Field call = body["function_call"];
  if (!call.unused() && !(call.is_text() && (call.text() == "auto" || call.text() == "none"))) {
    call.reject("is not supported; use tools and tool_choice");
  }
}

void refuse_unsupported(const Field& body) {
  refuse_unsupported_values(body);
  for (const char* name : kUnsupportedFields) {
    if (!body[name].unused()) body[name].reject("is not supported; leave it out");
  }
  for (const char* kind : {"json", "regex", "choice", "grammar", "whitespace_pattern"}) {
    const Field old = body[format_text("guided_{}", kind)];
    if (!old.unused()) old.reject(format_text("is not supported; use structured_outputs.{}", kind));
  }
  if (body["best_of"].integer(1, kLargestInt) >
      body["n"].integer(1, kMaxChoicesPerPrompt).value_or(1)) {
    body["best_of"].reject("above n is not supported");
  }
}

}  // namespace

SamplingParams default_sampling(const GenerationDefaults& defaults) {
  SamplingParams params;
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

SamplingParams read_sampling(const Field& body, const ServedModel& model) {
  SamplingParams params = default_sampling(model.defaults);
  const auto read = [&](const char* name, float& value, double lowest, double highest) {
    value = body[name].number(lowest, highest).value_or(value);
  };
  read("temperature", params.temperature, 0, 100);
  read("top_p", params.top_p, 0, 1);
  read("min_p", params.min_p, 0, 1);
  read("presence_penalty", params.presence_penalty, -2, 2);
  read("frequency_penalty", params.frequency_penalty, -2, 2);
  read("repetition_penalty", params.repetition_penalty, 0.01, 100);
  if (params.temperature < kLowestTemperature) params.temperature = 0;
  if (params.top_p == 0) body["top_p"].must_be("above 0");
  params.top_k = body["top_k"].integer(-1, kLargestInt).value_or(params.top_k);
  const auto seed = body["seed"].integer(std::numeric_limits<int64_t>::min(),
                                         std::numeric_limits<int64_t>::max());
  if (seed != -1) params.seed = seed;  // As in vLLM, -1 asks for none.
  params.logit_bias = read_logit_bias(body["logit_bias"], model.vocab);

  params.min_tokens = body["min_tokens"].integer(0, model.max_model_len).value_or(0);
  params.stop = read_stops(body["stop"]);
  if (body["stop_token_ids"].size() > kMaxStopTokens) {
    body["stop_token_ids"].reject(format_text("may hold {} ids at most", kMaxStopTokens));
  }
  params.stop_token_ids = body["stop_token_ids"].tokens(model.vocab);
  params.include_stop_str_in_output = body["include_stop_str_in_output"].boolean(false);
  params.ignore_eos = body["ignore_eos"].boolean(false);
  params.skip_special_tokens = body["skip_special_tokens"].boolean(params.skip_special_tokens);
  params.prompt_logprobs = body["prompt_logprobs"].integer(0, kMaxTopLogprobs);
  return params;
}

Request read_request(const Field& body, const ServedModel& model) {
  refuse_unsupported(body);
  Request request{.params = read_sampling(body, model),
                  .cache_salt = body["cache_salt"].text().value_or("")};
  if (request.cache_salt.size() > kMaxCacheSaltBytes) {
    body["cache_salt"].reject(format_text("may have {} bytes at most", kMaxCacheSaltBytes));
  }
  return request;
}

std::vector<Token> added_tokens(bool add_special_tokens, const ServedModel& model) {
  return add_special_tokens ? model.required_tokenizer().encode("", true) : std::vector<Token>();
}

void truncate_prompt(std::vector<Token>& prompt, const Field& body, std::optional<int> max_tokens,
                     int max_model_len, std::span<const Token> added) {
  const std::string side = body["truncation_side"].text().value_or("left");
  if (side != "left" && side != "right") body["truncation_side"].must_be("left or right");
  const Field field = body["truncate_prompt_tokens"];
  const auto limit = field.integer(-1, kLargestInt);
  if (!limit) return;
  if (*limit == 0) field.must_be("positive, or -1 for what fits");
  const int64_t kept = *limit == -1 ? std::max(max_model_len - max_tokens.value_or(1), 1) : *limit;
  const int64_t excess = std::ssize(prompt) - kept;
  if (excess <= 0) return;
  if (std::ssize(added) > kept) added = {};
  const int64_t leading = std::ranges::mismatch(added, prompt).in1 - added.begin();
  const int64_t trailing = std::ssize(added) - leading;
  const auto first = prompt.begin() + (side == "left" ? leading : kept - trailing);
  prompt.erase(first, first + excess);
}

std::vector<Request> expand_choices(const std::vector<Request>& prompts, int n) {
  size_t tokens = 0;
  for (const Request& request : prompts) tokens += n * request.prompt.size();
  const auto check = [](size_t count, size_t limit, const char* things) {
    if (count <= limit) return;
    fail("the request's prompts and n make {} {}, and the limit is {}; split it", count, things,
         limit);
  };
  check(prompts.size() * n, kMaxChoices, "choices");
  check(tokens, kMaxRequestTokens, "prompt tokens");

  std::vector<Request> choices;
  for (const Request& prompt : prompts) {
    for (int sample = 0; sample < n; ++sample) {
      auto& seed = choices.emplace_back(prompt).params.seed;
      if (seed) *seed += sample;
    }
  }
  return choices;
}

}  // namespace nybble::server
