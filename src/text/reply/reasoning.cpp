#include "text/reply/reasoning.h"

#include <algorithm>
#include <utility>

#include "text/reply/scanning.h"

namespace nybble {

ReasoningSplitter::ReasoningSplitter(Reasoning start, bool by_token)
    : start_(start),
      by_token_(by_token),
      phase_(start == Reasoning::none     ? Phase::answer
             : start == Reasoning::closed ? Phase::closing
                                          : Phase::opening) {}

void ReasoningSplitter::push(std::string_view bytes) {
  held_ += characters_.push(bytes);
  read(false);
}

void ReasoningSplitter::end_reasoning() {
  if (phase_ > Phase::thoughts) return;
  if (phase_ == Phase::thoughts || start_ == Reasoning::begun) {
    finish();
    reasoned_ = true;
  }
  phase_ = Phase::closing;
}

void ReasoningSplitter::finish() {
  held_ += characters_.finish();
  read(true);
}

ReasoningSplitter::Split ReasoningSplitter::take() { return std::exchange(out_, {}); }

void ReasoningSplitter::read(bool complete) {
  while (!held_.empty() && step(complete)) {
  }
}

// False when more text is needed.
bool ReasoningSplitter::step(bool complete) {
  Lookahead text(held_, complete);
  if (phase_ == Phase::opening) {
    const bool opens = text.is(0, kThinkOpen);
    if (text.starved()) return false;
    if (opens) pass(kThinkOpen.size(), out_.reasoning.opening);
    reasoned_ = opens || start_ == Reasoning::begun;
    phase_ = reasoned_ ? Phase::thoughts : Phase::closing;
  } else if (phase_ == Phase::thoughts) {
    const bool closes = !by_token_ && text.is(0, kThinkClose);
    if (text.starved()) return false;
    if (closes) phase_ = Phase::closing;
    if (!closes) pass(std::min(held_.find('<', 1), held_.size()), out_.reasoning.thoughts);
  } else if (phase_ == Phase::closing) {
    const size_t newlines = text.skip(0, "\n");
    const bool closes = text.is(newlines, kThinkClose);
    if (text.starved() && (!reasoned_ || newlines == 0)) return false;
    reasoned_ = reasoned_ || closes;
    const size_t bytes = reasoned_ ? newlines + (closes ? kThinkClose.size() : 0) : 0;
    pass(bytes, out_.reasoning.closing);
    if (bytes == 0) phase_ = Phase::answer;
  } else {
    out_.text += std::exchange(held_, {});
  }
  return true;
}

void ReasoningSplitter::pass(size_t bytes, size_t& count) {
  out_.text.append(held_, 0, bytes);
  held_.erase(0, bytes);
  count += bytes;
}

}  // namespace nybble
