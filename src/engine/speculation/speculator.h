// The host's part of speculative decoding: how many drafts a step verifies, and how many the device
// makes for the next one.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/draft_depth.h"
#include "engine/speculation/drafter.h"

namespace nybble {

// What one request knows of its drafts: the next ones, and how good the last ones were.
class Drafts {
 public:
  // Compares the drafts with the tokens that came, and forgets them. A draft need not have been
  // verified for that. Tokens from `draft_vocab` on count as rare.
  void learn_from(std::span<const Token> came, int draft_vocab);

  // The chance that a draft is right, if those before it were.
  double acceptance() const { return hits_ / tries_; }
  bool last_was_right() const { return last_was_right_; }
  bool any_was_right() const { return any_was_right_; }
  double rare_share() const { return rare_share_; }

  std::vector<Token> tokens;  // guesses at what follows the last token that the host has seen
  int count = 0;              // that its next span can verify, once the steps in flight have run
  ContextIndex index;

  // While drafts do not pay: the steps since one was made, and between two of them.
  static constexpr double kFirstPause = 8;
  int steps_without = 0;
  double pause = kFirstPause;

 private:
  // Old counts fade. A request starts as if it had seen two drafts of a good drafter.
  double hits_ = 1.4;
  double tries_ = 2;
  double rare_share_ = 0;
  bool last_was_right_ = false;
  bool any_was_right_ = false;
};

struct SpeculationSetup {
  int max_drafts = 0;
  int draft_vocab = 0;
  StepCosts costs;
};

class Speculator {
 public:
  Speculator(SpeculationSetup setup, const Drafter& drafter);

  // Sets num_drafts and lookahead of a step's decodes. `drafts` has each one's.
  Drafting plan(std::span<ScheduledSpan> decodes, std::span<Drafts* const> drafts,
                bool last_step_verified);
  // Whether the next step should wait for the tokens of this one, which was the last to be planned.
  bool needs_tokens(const StepPlan& step) const {
    return drafter_.drafts_on_host() ? may_draft(step.num_decodes) : step.verifies && on_trial_;
  }
  // Takes what a span has yielded. The device has made `num_new` drafts after it.
  void record(const StepSpan& span, const AcceptResult& result, int num_new,
              std::span<const Token> tokens, Drafts& drafts);

  void fix_drafts(std::optional<FixedDrafts> fixed) { fixed_ = fixed; }
  const DraftCounts& counts() const { return counts_; }
  void count_from(const DraftCounts& counts) { counts_ = counts; }

 private:
  bool may_draft(int num_decodes) const {
    return num_decodes > 0 && num_decodes < std::ssize(setup_.costs.plain);
  }
  int choose_num_new(std::vector<DraftOffer> offers, const DraftTerms& terms,
                     std::span<Drafts* const> drafts);

  SpeculationSetup setup_;
  const Drafter& drafter_;
  std::optional<FixedDrafts> fixed_;
  // None of the last step's requests has had a right draft yet. Waiting for that step's verdict
  // costs far less than verifying once more in vain.
  bool on_trial_ = false;
  DraftCounts counts_;
};

}  // namespace nybble
