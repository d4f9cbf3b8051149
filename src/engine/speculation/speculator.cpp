#include "engine/speculation/speculator.h"

#include <algorithm>
#include <utility>

#include "graph/limits.h"

namespace nybble {
namespace {

// While drafts do not pay, one is still made now and then, and again while it is right. It is only
// compared with the token that comes. That is how a request finds out that they would pay again.
// The pause doubles up to this many steps, and is never so short that they take over this share of
// the time.
constexpr double kLongestPause = 32;
constexpr double kProbingShare = 0.015;
constexpr double kBestAcceptance = 0.95;
// Where more of the recent tokens lie beyond the draft vocabulary, drafts take the whole.
constexpr double kMaxRareShare = 0.125;
constexpr double kFading = 15.0 / 16;

}  // namespace

void Drafts::learn_from(std::span<const Token> came, int draft_vocab) {
  for (size_t i = 0; i < std::min(came.size(), tokens.size()); ++i) {
    last_was_right_ = came[i] == tokens[i];
    any_was_right_ = any_was_right_ || last_was_right_;
    hits_ = kFading * hits_ + (last_was_right_ ? 1 : 0);
    tries_ = kFading * tries_ + 1;
    if (!last_was_right_) break;
  }
  for (const Token token : came) {
    rare_share_ = kFading * rare_share_ + (token >= draft_vocab ? 1 - kFading : 0);
  }
  tokens.clear();
}

Speculator::Speculator(SpeculationSetup setup, const Drafter& drafter)
    : setup_(std::move(setup)), drafter_(drafter) {}

Drafting Speculator::plan(std::span<ScheduledSpan> decodes, std::span<Drafts* const> drafts,
                          bool last_step_verified) {
  const int count = static_cast<int>(decodes.size());
  if (!may_draft(count)) return {};
  std::vector<DraftOffer> now;
  std::vector<DraftOffer> next;
  double rare_share = 0;
  for (int i = 0; i < count; ++i) {
    const Sequence& sequence = *decodes[i].sequence;
    const int context_len = decodes[i].context_len;
    Drafts& own = *drafts[i];
    if (drafter_.drafts_on_host() && context_len < sequence.size()) {
      own.tokens = drafter_.look_up(sequence.tokens, own.index);
      own.count = static_cast<int>(own.tokens.size());
    }
    // The step's own sample and the last draft's take two of the tokens that are left.
    const int room = std::max(sequence.max_len - context_len - 2, 0);
    now.push_back({std::min(own.count, room), own.acceptance(), context_len});
    next.push_back({std::clamp(room - 1, 0, setup_.max_drafts), own.acceptance(), context_len});
    rare_share += own.rare_share() / count;
  }
  on_trial_ = !fixed_ && std::ranges::none_of(drafts, &Drafts::any_was_right);
  const DraftTerms terms{
      .whole_vocabulary = fixed_ ? fixed_->whole_vocabulary : rare_share > kMaxRareShare,
      .begins = !last_step_verified,
      .forced = fixed_.has_value()};
  const std::vector<int> depths = choose_depths(now, setup_.costs, terms);
  const int num_new =
      drafter_.drafts_on_host() ? 0 : choose_num_new(std::move(next), terms, drafts);
  for (int i = 0; i < count; ++i) {
    decodes[i].num_drafts = depths[i];
    decodes[i].lookahead = num_new;
  }
  return {num_new > 0 ? count : 0, num_new, terms.whole_vocabulary};
}

int Speculator::choose_num_new(std::vector<DraftOffer> offers, const DraftTerms& terms,
                               std::span<Drafts* const> drafts) {
  const StepCosts& costs = setup_.costs;
  const auto deepest = [&] { return std::ranges::max(choose_depths(offers, costs, terms)); };
  int num_new = deepest();
  const bool promising = std::ranges::all_of(drafts, &Drafts::last_was_right);
  const double share =
      costs.pass(offers.size(), terms.whole_vocabulary) / costs.plain[offers.size()];
  const bool probes = num_new == 0 && !promising;
  Drafts& oldest = *drafts.front();  // It keeps the count for the whole batch.
  const double pause = std::max(oldest.pause, share / kProbingShare);
  if (probes && ++oldest.steps_without < pause) return 0;
  oldest.steps_without = 0;
  oldest.pause = probes ? std::min(2 * pause, kLongestPause) : Drafts::kFirstPause;
  if (num_new == 0) {
    for (DraftOffer& offer : offers) offer.acceptance = kBestAcceptance;
    num_new = std::min(deepest(), 1);
  }
  if (num_new == 0 || !costs.drafts_blocks) return num_new;
  return drafts_that_fit(setup_.max_drafts, static_cast<int>(costs.verified.size()) - 1,
                         static_cast<int>(offers.size()));
}

void Speculator::record(const StepSpan& span, const AcceptResult& result, int num_new,
                        std::span<const Token> tokens, Drafts& drafts) {
  drafts.learn_from(tokens, setup_.draft_vocab);
  drafts.tokens.assign(result.drafts, result.drafts + num_new);
  if (span.num_drafts == 0) return;
  ++counts_.rounds;
  counts_.drafted += span.num_drafts;
  counts_.accepted += result.accepted;
  for (int place = 0; place < result.accepted; ++place) ++counts_.accepted_at[place];
}

}  // namespace nybble
