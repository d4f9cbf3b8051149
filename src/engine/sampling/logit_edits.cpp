#include "engine/sampling/logit_edits.h"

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
  if (!has_penalties()) return;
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

std::vector<LogitEdit> LogitEdits::edits_after(std::span<const Token> drafts) const {
  std::vector<LogitEdit> edits = edits_;
  if (!has_penalties()) return edits;
  std::unordered_map<Token, Causes> changed;
  for (const Token token : drafts) {
    const auto known = causes_.find(token);
    Causes& causes =
        changed.try_emplace(token, known != causes_.end() ? known->second : Causes{edits.size()})
            .first->second;
    ++causes.output_count;
    edits.resize(std::max(edits.size(), causes.index + 1));
    edits[causes.index] = edit_for(token, causes);
  }
  return edits;
}

LogitEdit LogitEdits::edit_for(Token token, const Causes& causes) const {
  const bool in_output = causes.output_count > 0;
  const float bias = causes.bias - frequency_ * static_cast<float>(causes.output_count) -
                     (in_output ? presence_ : 0.0F);
  return {token, causes.in_prompt || in_output ? repetition_ : 1.0F,
          causes.banned ? -std::numeric_limits<float>::infinity() : bias};
}

void LogitEdits::refresh(const Causes& causes) {
  edits_[causes.index] = edit_for(edits_[causes.index].token, causes);
}

}  // namespace nybble
