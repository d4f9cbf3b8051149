#include "server/admission.h"

#include <algorithm>
#include <utility>

#include "engine/validation.h"
#include "server/api_error.h"

namespace nybble::server {

void check_logprobs(const SamplingParams& params, const AdmissionOptions& options) {
  const int logprobs = std::max(params.logprobs.value_or(0), params.prompt_logprobs.value_or(0));
  if (logprobs > options.max_logprobs) {
    fail("the request asks for {} logprobs a token, and --max-logprobs is {}; ask for fewer",
         logprobs, options.max_logprobs);
  }
}

double longest_step_seconds(const EngineInfo& info) {
  constexpr double kPatience = 60;
  // Far below a core's rate, so that a throttled or shared one still passes.
  constexpr double kFlopsPerThread = 1e9;
  if (info.device.kind != DeviceKind::cpu) return kPatience;
  const ModelWork& work = info.work;
  const double token_flops = work.bf16_flops_per_token + work.fp8_flops_per_token +
                             work.attention_flops_per_pair * info.max_model_len;
  return kPatience +
         info.max_num_batched_tokens * token_flops / (info.device.num_sms * kFlopsPerThread);
}

Admission::Admission(Engine& engine, const Metrics& metrics, const AdmissionOptions& options,
                     std::optional<int> default_max_tokens)
    : engine_(engine),
      metrics_(metrics),
      options_(options),
      default_max_tokens_(default_max_tokens),
      logprobs_(options.max_logprob_bytes) {}

void Admission::check_health() const {
  if (!engine_.healthy()) throw ApiError(503, "the device has failed; restart the server");
  const double stalled = engine_.stats().stalled_seconds;
  if (stalled > options_.stall_seconds.value_or(longest_step_seconds(engine_.info()))) {
    throw ApiError(
        503,
        format_text("the engine has made no progress for {:.0f} s; restart the server", stalled));
  }
}

std::unique_ptr<Reply> Admission::admit(GenerationJob generation, const Wake& wake) {
  for (Request& request : generation.choices) {
    apply_options(request);
    engine_.validate(request);
  }
  check_health();
  const std::lock_guard lock(mutex_);
  check_room(static_cast<int>(generation.choices.size()));
  return start_generation(engine_, metrics_, logprobs_, std::move(generation), wake);
}

void Admission::apply_options(Request& request) const {
  SamplingParams& params = request.params;
  check_logprobs(params, options_);
  const auto shorten_to = [&](int limit) {
    if (output_limit(request, engine_.info().max_model_len) > limit) params.max_tokens = limit;
  };
  if (default_max_tokens_ && !params.max_tokens) {
    shorten_to(std::max(*default_max_tokens_, params.min_tokens));
  }
  if (options_.max_new_tokens) shorten_to(*options_.max_new_tokens);
}

void Admission::check_room(int choices) const {
  if (choices > options_.max_unfinished) {
    fail("the request makes {} choices, and --max-num-queued-reqs is {}; split it", choices,
         options_.max_unfinished);
  }
  if (engine_.unfinished_requests() > options_.max_unfinished - choices) {
    metrics_.count_rejection("max_num_queued_reqs");
    throw ApiError(503, format_text("the queue of {} requests is full; try again shortly",
                                    options_.max_unfinished));
  }
  // The request's own prompt is left out, so that one above the limit can be served.
  if (metrics_.queued_prompt_tokens() >= options_.max_queued_tokens) {
    metrics_.count_rejection("max_num_queued_tokens");
    throw ApiError(503, format_text("the queue of {} prompt tokens is full; try again shortly",
                                    options_.max_queued_tokens));
  }
}

}  // namespace nybble::server
