// The arithmetic of `nybble bench`: speeds from the times of tokens, and the limits to them.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "base/elapsed.h"
#include "device/backend.h"
#include "engine/engine.h"

namespace nybble::cli {

using Clock = std::chrono::steady_clock;

// `values` must not be empty.
double median(std::vector<double> values);

// Tokens per second, if a step took only the longer of its reads and its matrix work. It reads
// as many experts as tokens that choose evenly would.
double prefill_limit(const ModelWork& work, const DeviceLimits& limits, int prompt_tokens,
                     int tokens_per_step);
double decode_limit(const ModelWork& work, const DeviceLimits& limits, int sequences,
                    double context);

struct TokenEvent {
  size_t sequence;
  double seconds;
  size_t tokens;
};

struct SteadyDecode {
  double tokens_per_second;
  double generated;  // a sequence's mean output so far, over the steps that counted
};

inline constexpr int kStepsPerWindow = 8;

// The median rate of the windows of steps in which every sequence decoded, after one window of
// warm-up. `events` are in order of time. Nothing when there is no such window.
std::optional<SteadyDecode> steady_decode(std::span<const TokenEvent> events, size_t sequences);

}  // namespace nybble::cli
