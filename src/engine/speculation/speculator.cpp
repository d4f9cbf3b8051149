#include "engine/speculation/speculator.h"

#include <algorithm>
#include <utility>

namespace nybble {
namespace {

// While drafts do not pay, one is still made this often, and again while it is right. It is only
// compared with the token that comes. That is how a request finds out that they would pay again.
constexpr int kProbePeriod = 8;
constexpr double kMaxProbingShare = 0.015;  // of the time; a dear drafter is tried less often
constexpr double kBestAcceptance = 0.95;
// Where more of the recent tokens lie beyond the short vocabulary, drafts take the whole.
constexpr double kMaxRareShare = 0.125;

DraftTerms terms_for(std::span<RequestState* const> step) {
  double rare_share = 0;
  for (RequestState* generation : step) {
    if (const std::optional<FixedDrafts>& fixed = generation->fixed_drafts()) {
      return {.whole_vocabulary = fixed->whole_vocabulary, .forced = true};
    }
    rare_share += generation->drafts().rare_share() / static_cast<double>(step.size());
  }
  return {.whole_vocabulary = rare_share > kMaxRareShare};
}

}  // namespace

Speculator::Speculator(SpeculationSetup setup, Scheduler& scheduler)
    : setup_(std::move(setup)), scheduler_(scheduler) {}

bool Speculator::add_step(std::span<RequestState* const> step, bool copies_state,
                          StepInputs& inputs) {
  const bool verified_last = !spans_.empty();
  depths_.clear();
  spans_.clear();
  if (step.size() >= setup_.costs.plain.size() ||
      !std::ranges::all_of(step, &RequestState::is_decoding)) {
    return false;
  }
  DraftTerms terms = terms_for(step);
  terms.begins = !verified_last;
  depths_ = choose_verified(step, terms);
  if (setup_.options.method == Speculation::mtp) {
    inputs.drafting = {choose_passes(step, terms), terms.whole_vocabulary};
  }
  for (size_t index = 0; index < step.size(); ++index) {
    Sequence& sequence = step[index]->sequence();
    depths_[index] = std::min(depths_[index], sequence.capacity() - sequence.size());
    step[index]->add_decoding(inputs, depths_[index]);
  }
  if (inputs.rows() > std::ssize(step)) log_rows(step, copies_state, inputs);
  return true;
}

std::vector<int> Speculator::choose_verified(std::span<RequestState* const> step,
                                             const DraftTerms& terms) {
  const SpeculationOptions& options = setup_.options;
  // Each row has its own list of edits, which a draft may lengthen by one.
  int64_t edits = 1;
  for (RequestState* generation : step) edits += generation->sequence().edit_count + kMaxDrafts;
  const auto most =
      static_cast<int>(std::max<int64_t>(scheduler_.limits().max_edits / edits - 1, 0));

  std::vector<DraftOffer> offers;
  for (RequestState* generation : step) {
    Drafts& drafts = generation->drafts();
    const Sequence& sequence = generation->sequence();
    if (options.method == Speculation::ngram) {
      drafts.tokens = drafts.index.continuation(sequence.tokens, options.shortest_match,
                                                options.longest_match, options.drafts);
    }
    offers.push_back(
        {std::min(generation->usable_drafts(), most), drafts.acceptance(), sequence.computed});
  }
  return choose_depths(offers, setup_.costs, terms);
}

int Speculator::choose_passes(std::span<RequestState* const> step, const DraftTerms& terms) {
  std::vector<DraftOffer> offers;
  for (RequestState* generation : step) {
    offers.push_back({std::clamp(generation->tokens_left() - 2, 0, setup_.options.drafts),
                      generation->drafts().acceptance(), generation->sequence().computed});
  }
  const auto deepest = [&] { return std::ranges::max(choose_depths(offers, setup_.costs, terms)); };
  const int passes = deepest();
  const bool promising =
      std::ranges::all_of(step, [](RequestState* each) { return each->drafts().last_was_right(); });
  const double pass_share =
      setup_.costs.pass(step.size(), terms.whole_vocabulary) / setup_.costs.plain[step.size()];
  const double period = std::max<double>(kProbePeriod, pass_share / kMaxProbingShare);
  if (passes == 0 && !promising && ++steps_without_drafts_ < period) return 0;
  steps_without_drafts_ = 0;
  if (passes > 0) return passes;
  for (DraftOffer& offer : offers) offer.acceptance = kBestAcceptance;
  return std::min(deepest(), 1);
}

// A sequence that goes on in its slot takes its kept rows along. It may have been preempted and
// resumed in between, so a copy of any slot has them all settled first.
void Speculator::log_rows(std::span<RequestState* const> step, bool copies_state,
                          StepInputs& inputs) {
  log_half_ = 1 - log_half_;
  const int first_log_row = log_half_ * static_cast<int>(setup_.costs.verified.size() - 1);
  int row = 0;
  for (size_t index = 0; index < step.size(); ++index) {
    const Sequence& sequence = step[index]->sequence();
    VerifiedSpan span{
        row, 1 + depths_[index], sequence.computed, sequence.state_slot, first_log_row + row, 0, 0};
    const auto last = unsettled_.find(sequence.id);
    if (!copies_state && last != unsettled_.end() && last->second.state_index == span.state_index &&
        last->second.context_len == span.context_len) {
      span.kept_row = last->second.kept_row;
      span.kept = last->second.kept;
      unsettled_.erase(last);
    }
    spans_.push_back(span);
    row += span.query_len;
  }
  inputs.verify(spans_);
}

std::vector<VerifiedSpan> Speculator::take_unsettled() {
  std::vector<VerifiedSpan> spans;
  for (const auto& [id, span] : std::exchange(unsettled_, {})) spans.push_back(span);
  return spans;
}

void Speculator::record(int index, RequestState& generation, const RequestOutput& update,
                        std::span<const AcceptResult> accept_results) {
  Drafts& drafts = generation.drafts();
  drafts.learn_from(update.tokens, setup_.draft_vocab);
  if (depths_.empty() || accept_results.empty()) return;
  const AcceptResult& verdict = accept_results[index];
  if (std::ssize(update.tokens) > verdict.accepted) {
    drafts.tokens.assign(verdict.drafts, verdict.drafts + verdict.drafted);
  }
  if (spans_.empty()) return;

  const VerifiedSpan& span = spans_[index];
  const Sequence& sequence = generation.sequence();
  unsettled_[sequence.id] = {0,
                             0,
                             sequence.computed,
                             span.state_index,
                             0,
                             span.log_row,
                             sequence.computed - span.context_len};
  if (depths_[index] == 0) return;
  ++counts_.rounds;
  counts_.drafted += depths_[index];
  counts_.accepted += verdict.accepted;
  for (int place = 0; place < verdict.accepted; ++place) ++counts_.accepted_at[place];
}

}  // namespace nybble
