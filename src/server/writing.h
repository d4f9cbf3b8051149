// What the replies of every API have in common.
#pragma once

#include <cstddef>
#include <random>
#include <string>
#include <string_view>

#include "base/error.h"
#include "engine/request.h"

namespace nybble::server {

inline std::string random_id(std::string_view prefix) {
  thread_local std::random_device random;
  return format_text("{}{:08x}{:08x}{:08x}", prefix, random(), random(), random());
}

// In tokens.
struct Usage {
  size_t prompt = 0;
  size_t cached = 0;  // of the prompt
  size_t output = 0;
  size_t reasoning = 0;  // of the output

  // A prompt counts once, however many choices it has.
  void add(const RequestOutput& update, bool first_choice) {
    if (first_choice) cached += update.cached_tokens;
    output += update.tokens.size();
    reasoning += update.reasoning_tokens;
  }
};

}  // namespace nybble::server
