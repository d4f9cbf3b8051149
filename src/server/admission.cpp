#include "server/admission.h"

#include <utility>

#include "engine/validation.h"
#include "server/http/errors.h"

namespace nybble::server {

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
  for (Request& request : generation.request.prompts) {
    const std::optional<int>& limit = options_.max_new_tokens;
    if (!limit || output_limit(request, engine_.info().max_model_len) <= *limit) continue;
    request.params.max_tokens = limit;
    engine_.validate(request);
  }
  check_health();
  const std::lock_guard lock(mutex_);
  check_room(static_cast<int>(generation.request.prompts.size()) * generation.request.n);
  return start_generation(engine_, metrics_, logprobs_, std::move(generation), wake);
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
