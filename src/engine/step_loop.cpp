#include "engine/step_loop.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "cache/tiers/prefix_tiers.h"

namespace nybble {
namespace {

// Pinning would hold up any request, so it waits until none has come for this long.
constexpr std::chrono::milliseconds kIdleBeforePinning{250};

}  // namespace

StepLoop::StepLoop(const LoadedModel& model, bool prefix_caching, StatsHandler on_stats)
    : model_(model),
      on_stats_(std::move(on_stats)),
      scheduler_(model.cache->layout, model.limits, prefix_caching, model.info.time_budget),
      commits_(model.cache->layout.has_state() ? model.limits.max_verified_tokens : 0) {
  enter_device();
}

void StepLoop::enter_device() {
  if (const Drafter* drafter = model_.ranks.front().drafter.get()) {
    speculator_.emplace(model_.speculation, *drafter).count_from(earlier_drafts_);
    speculator_->fix_drafts(fixed_drafts_);
  }
  if (model_.tiers.host_bytes > 0) {
    tiers_ = &scheduler_.open_tiers(model_.cache->layout, model_.cache->storage, model_.backend(),
                                    model_.tiers);
  }
}

void StepLoop::leave_device() {
  scheduler_.preempt_all();
  settle_cache();
  tiers_ = nullptr;
  scheduler_.leave_device();
  if (speculator_) earlier_drafts_ = speculator_->counts();
  speculator_.reset();
  earlier_experts_ = experts_;
}

void StepLoop::finish_steps() {
  while (!in_flight_.empty()) collect();
}

bool StepLoop::has_work() const {
  return !jobs_.empty() || !in_flight_.empty() || (tiers_ != nullptr && tiers_->has_work());
}

void StepLoop::add(std::shared_ptr<Job> job) {
  Sequence& sequence = job->state.sequence();
  scheduler_.add(sequence, job->sibling);
  jobs_.emplace(sequence.id, std::move(job));
}

void StepLoop::remove(RequestId id) {
  RequestState* state = find(id);
  if (state == nullptr) return;
  scheduler_.remove(state->sequence(), commits_.final_state_len(state->sequence()));
  jobs_.erase(id);
}

void StepLoop::fix_drafts(std::optional<FixedDrafts> fixed) {
  fixed_drafts_ = fixed;
  if (speculator_) speculator_->fix_drafts(fixed);
}

void StepLoop::advance() {
  if (tiers_ != nullptr) tiers_->poll();
  const bool submitted = submit();
  if (in_flight_.size() > (submitted ? 1 : 0)) collect();
  deliver();
  if (!submitted) return tend_tiers();
  const InFlight& step = in_flight_.back();
  if (step.plan.num_masks > 0) submit_masks(step);
  if (can_run_ahead_of(step)) return model_.workers->wait_for_decoder();
  collect();
}

// With no step to carry them, the commits and the copies go to the device alone.
void StepLoop::settle_cache() {
  StepPlan plan{.copies = scheduler_.take_copies()};
  commits_.add_commits(plan);
  if (!plan.copies.empty() || !plan.commits.empty()) model_.workers->settle(plan);
}

// While no step runs. Nothing signals the end of a copy, so this polls.
void StepLoop::tend_tiers() {
  if (tiers_ == nullptr || scheduler_.running() > 0) return;
  settle_cache();
  tiers_->advance();
  if (jobs_.empty() && std::chrono::steady_clock::now() - last_busy_ > kIdleBeforePinning)
    tiers_->pin_ahead();
  pause_ = std::chrono::microseconds(jobs_.empty() ? 500 : 50);
}

// Launching the next step could hold up a prompt's first token, and on a CPU every token. But while
// requests queue, the device must not idle.
bool StepLoop::can_run_ahead_of(const InFlight& step) const {
  return model_.workers->is_asynchronous() && (!step.ends_prompt || scheduler_.waiting() > 0) &&
         !(speculator_ && speculator_->needs_tokens(step.plan));
}

bool StepLoop::submit() {
  InFlight step;
  StepPlan& plan = step.plan;
  size_t num_planned = 0;  // decodes that were running already
  const auto choose_drafts = [&](std::span<ScheduledSpan> decodes, bool /*has_prompts*/) {
    std::vector<Drafts*> drafts;
    for (const ScheduledSpan& span : decodes) drafts.push_back(&find(span.sequence->id)->drafts());
    plan.drafting = speculator_->plan(decodes, drafts, last_step_verified_);
    num_planned = decodes.size();
  };
  const std::span<const ScheduledSpan> spans =
      scheduler_.schedule(speculator_ ? DraftPolicy(choose_drafts) : DraftPolicy());
  if (spans.empty()) return false;

  step.spans.assign(spans.begin(), spans.end());
  plan.copies = scheduler_.take_copies();
  plan.verifies = last_step_verified_ =
      std::ranges::any_of(spans, [](const ScheduledSpan& span) { return span.num_drafts > 0; });
  for (size_t index = 0; index < spans.size(); ++index) {
    const ScheduledSpan& span = spans[index];
    RequestState& state = *find(step.ids.emplace_back(span.sequence->id));
    // The replay buffer has room only for the decodes that the speculator has seen.
    state.add_span(plan, span, plan.verifies ? index < num_planned : span.decodes);
    state.drafts().count = index < num_planned ? plan.drafting.num_drafts : 0;
    step.ends_prompt = step.ends_prompt || state.ends_prompt(span);
  }
  plan.snapshot_slot = spans.back().snapshot_slot;
  plan.snapshot_tokens = spans.back().snapshot_tokens;
  commits_.add_commits(plan);

  // A replay returns at once, and then outputs go out while the device works.
  if (!model_.workers->is_asynchronous() || !model_.workers->has_graph_for(plan)) deliver();
  step.ticket = model_.workers->submit(plan);
  in_flight_.push_back(std::move(step));
  if (tiers_ != nullptr) tiers_->advance();
  return true;
}

// The step before has been collected, so the host knows the tokens that the masks follow.
void StepLoop::submit_masks(const InFlight& step) {
  const size_t words = mask_words(model_.context.vocab);
  masks_.resize(step.plan.num_masks * words);
  for (size_t index = 0; index < step.ids.size(); ++index) {
    const StepSpan& span = step.plan.spans[index];
    RequestState* state = find(step.ids[index]);
    if (state == nullptr || span.first_mask < 0) continue;
    state->fill_masks(std::span(masks_).subspan(span.first_mask * words, span.num_sampled * words),
                      span.num_drafts);
  }
  model_.workers->submit_masks(masks_);
}

void StepLoop::collect() {
  const InFlight step = std::move(in_flight_.front());
  in_flight_.pop_front();
  const StepResults results = model_.workers->collect(step.ticket);
  if (results.experts != nullptr) {
    experts_ = {earlier_experts_.used + results.experts->used,
                earlier_experts_.fetched + results.experts->fetched};
  }
  unsigned computed = 0;
  for (int index = 0; index < std::ssize(step.ids); ++index) {
    RequestState* state = find(step.ids[index]);
    if (state == nullptr) continue;
    const StepSpan& span = step.plan.spans[index];
    const int accepted = span.num_drafts > 0 ? results.accepted[index].accepted : 0;
    step.spans[index].retire(accepted);
    computed += step.spans[index].num_tokens + accepted;
    std::optional<RequestOutput> output =
        state->take_results(span, results.samples.subspan(span.first_logit), accepted);
    if (!output) continue;
    if (speculator_) {
      const Drafting& drafting = step.plan.drafting;
      speculator_->record(span, results.accepted[index],
                          index < drafting.num_spans ? drafting.num_drafts : 0, output->tokens,
                          state->drafts());
    }
    post(step.ids[index], std::move(*output));
  }
  if (computed == 0) return;
  steps_.tokens += computed;
  ++steps_.up_to_power[std::bit_width(computed - 1)];
}

RequestState* StepLoop::find(RequestId id) {
  const auto job = jobs_.find(id);
  return job != jobs_.end() ? &job->second->state : nullptr;
}

void StepLoop::post(RequestId id, RequestOutput output) {
  const bool is_last = output.finish != FinishReason::none;
  outbox_.emplace_back(jobs_.at(id), std::move(output));
  if (is_last) remove(id);
}

void StepLoop::deliver() noexcept {
  const Limits& limits = model_.limits;
  const int slots = limits.max_num_seqs + limits.snapshots();
  on_stats_({.running = scheduler_.running(),
             .waiting = scheduler_.waiting(),
             .pages = limits.kv_blocks,
             .used_pages = limits.kv_blocks - scheduler_.free_blocks(),
             .state_slots = slots,
             .used_state_slots = slots - scheduler_.free_slots(),
             .preemptions = scheduler_.preemptions(),
             .drafts = speculator_ ? speculator_->counts() : earlier_drafts_,
             .steps = steps_,
             .experts = experts_,
             .tiers = tier_stats()});
  if (!outbox_.empty()) last_busy_ = std::chrono::steady_clock::now();
  for (auto& [job, output] : outbox_) job->on_output(std::move(output));
  outbox_.clear();
}

void StepLoop::fail_all(const std::string& reason) {
  while (!jobs_.empty()) {
    post(jobs_.begin()->first, {.finish = FinishReason::error, .error = reason});
  }
  deliver();
}

void StepLoop::turn_away(RequestId id, const std::string& reason) {
  if (has(id)) post(id, {.finish = FinishReason::error, .error = reason, .unavailable = true});
}

void StepLoop::turn_all_away(const std::string& reason) {
  while (!jobs_.empty()) turn_away(jobs_.begin()->first, reason);
}

void StepLoop::save_prefixes() {
  if (tiers_ == nullptr || model_.tiers.folder.empty()) return;
  settle_cache();
  tiers_->save_all();
}

void StepLoop::stop_restoring() {
  if (tiers_ != nullptr) tiers_->cancel_restore();
}

void StepLoop::close() {
  tiers_ = nullptr;
  scheduler_.close_tiers();
}

}  // namespace nybble
