#include "cli/speed.h"

#include <algorithm>
#include <numeric>

#include "graph/needs.h"

namespace nybble::cli {
namespace {

double matrix_seconds(const ModelWork& work, const DeviceLimits& limits, double tokens,
                      double attention_flops) {
  const double fp8_rate = limits.fp8_flops > 0 ? limits.fp8_flops : limits.bf16_flops;
  const double fp4_rate = limits.fp4_flops > 0 ? limits.fp4_flops : fp8_rate;
  return (tokens * work.bf16_flops_per_token + attention_flops) / limits.bf16_flops +
         tokens * (work.fp8_flops_per_token / fp8_rate + work.fp4_flops_per_token / fp4_rate);
}

double weight_bytes(const ModelWork& work, int tokens) {
  if (tokens == 0) return 0;
  return static_cast<double>(work.weight_bytes_per_step) +
         static_cast<double>(work.routed_expert_bytes) * share_of_experts_used(work.route, tokens);
}

double causal_pairs(double tokens) { return tokens * (tokens + 1) / 2; }

}  // namespace

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double prefill_limit(const ModelWork& work, const DeviceLimits& limits, int prompt_tokens,
                     int tokens_per_step) {
  const double tokens = prompt_tokens;
  const int full_steps = prompt_tokens / tokens_per_step;
  const double bytes = full_steps * weight_bytes(work, tokens_per_step) +
                       weight_bytes(work, prompt_tokens % tokens_per_step);
  double flops = work.attention_flops_per_pair * causal_pairs(tokens);
  for (const ModelWork::Limited& layers : work.limited_attention) {
    flops -= layers.flops_per_pair * causal_pairs(std::max(prompt_tokens - layers.tokens, 0));
  }
  return tokens / std::max(bytes / limits.read_bytes_per_second,
                           matrix_seconds(work, limits, tokens, flops));
}

double decode_limit(const ModelWork& work, const DeviceLimits& limits, int sequences,
                    double context) {
  // The state is read, and written at least as often as the deferred updates run out.
  double sequence_bytes =
      (1 + 1.0 / kMaxDeferred) * static_cast<double>(work.state_bytes_per_sequence) +
      static_cast<double>(work.kv_bytes_per_token) * context;
  double flops = work.attention_flops_per_pair * context;
  for (const ModelWork::Limited& layers : work.limited_attention) {
    const double unseen = std::max(context - layers.tokens, 0.0);
    sequence_bytes -= layers.bytes_per_token * unseen;
    flops -= layers.flops_per_pair * unseen;
  }
  const double bytes = weight_bytes(work, sequences) + sequences * sequence_bytes;
  return sequences / std::max(bytes / limits.read_bytes_per_second,
                              matrix_seconds(work, limits, sequences, sequences * flops));
}

std::optional<SteadyDecode> steady_decode(std::span<const TokenEvent> events, size_t sequences) {
  // The sequence that is the last to start is the clock: each of its updates ends a step.
  std::vector<size_t> generated(sequences);
  size_t started = 0;
  size_t next = 0;
  while (next < events.size() && started < sequences) {
    const TokenEvent& event = events[next++];
    if (generated[event.sequence] == 0 && event.tokens > 0) ++started;
    generated[event.sequence] += event.tokens;
  }
  if (started < sequences) return std::nullopt;
  const size_t clock = events[next - 1].sequence;

  std::vector<double> rates;
  double generated_sum = 0;
  bool warm = false;
  double window_start = events[next - 1].seconds;
  double tokens = 0;
  std::vector<int> updates(sequences);
  for (const TokenEvent& event : events.subspan(next)) {
    generated[event.sequence] += event.tokens;
    tokens += static_cast<double>(event.tokens);
    if (++updates[event.sequence] < kStepsPerWindow || event.sequence != clock) continue;
    if (warm && *std::min_element(updates.begin(), updates.end()) >= kStepsPerWindow) {
      rates.push_back(tokens / (event.seconds - window_start));
      generated_sum += std::accumulate(generated.begin(), generated.end(), 0.0) - tokens / 2;
    }
    warm = true;
    window_start = event.seconds;
    tokens = 0;
    std::fill(updates.begin(), updates.end(), 0);
  }
  if (rates.empty()) return std::nullopt;
  return SteadyDecode{median(rates), generated_sum / static_cast<double>(rates.size() * sequences)};
}

}  // namespace nybble::cli
