#include "engine/logit_edits.h"

#include <algorithm>
#include <limits>

namespace nybble {
namespace {

constexpr float kLargestBias = 100;  // OpenAI's range; vLLM clamps to it too

}  // namespace

LogitEdits::LogitEdits(const SamplingParams& params, std::span<const Token> prompt)
    : presence_(params.presence_penalty),
      frequency_(params.frequency_penalty),
      repetition_(params.repetition_penalty) {
  for (const auto& [token, bias] : params.logit_bias) {
    Causes& causes = causes_of(token);
    causes.bias = std::clamp(bias, -kLargestBias, kLargestBias);
    refresh(causes);
  }
  if (repetition_ == 1) return;
  for (const Token token : prompt) {
    Causes& causes = causes_of(token);
    causes.in_prompt = true;
    refresh(causes);
  }
}

void LogitEdits::add_output(Token token) {
  if (presence_ == 0 && frequency_ == 0 && repetition_ == 1) return;
  Causes& causes = causes_of(token);
  ++causes.output_count;
  refresh(causes);
}

void LogitEdits::set_banned(Token token, bool banned) {
  Causes& causes = causes_of(token);
  causes.banned = banned;
  refresh(causes);
}

LogitEdits::Causes& LogitEdits::causes_of(Token token) {
  const auto [entry, is_new] = causes_.try_emplace(token, Causes{edits_.size()});
  if (is_new) edits_.push_back({token, 1.0F, 0.0F});
  return entry->second;
}

void LogitEdits::refresh(const Causes& causes) {
  LogitEdit& edit = edits_[causes.index];
  const bool in_output = causes.output_count > 0;
  edit.repetition = causes.in_prompt || in_output ? repetition_ : 1.0F;
  edit.bias = causes.bias - frequency_ * static_cast<float>(causes.output_count) -
              (in_output ? presence_ : 0.0F);
  if (causes.banned) edit.bias = -std::numeric_limits<float>::infinity();
}

}  // namespace nybble
