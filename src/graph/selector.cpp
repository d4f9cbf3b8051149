#include "graph/selector.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/error.h"

namespace nybble {
namespace {

using Cause = Refusal::Cause;

// Costs are compared up to here, and the winner keeps every larger launch.
constexpr int kLargestComparedRows = 32768;
// In microseconds: finite, so that layouts can be compared, and beyond any estimate.
constexpr double kPlainCost = 1e30;

// Row counts that no kernel's limits divide. Costs are compared once per band, not per row count,
// so that the steps in a cost model cannot shred the plan.
struct Band {
  int first;
  int last;
  int timed_rows = 0;
  std::map<const KernelInfo*, double> times;  // measured at timed_rows, of kernels that can serve

  int compared_rows() const { return last == kAnyTokens ? first : last; }
};

bool is_linear(Op op) { return op == Op::linear || op == Op::expert_linear; }

bool covers(const KernelInfo& kernel, const Band& band) {
  return kernel.min_tokens <= band.first && band.last <= kernel.max_tokens;
}

std::string rows_served(const KernelInfo& kernel) {
  if (kernel.max_tokens == kAnyTokens) {
    return format_text("it is written for {} rows or more", kernel.min_tokens);
  }
  if (kernel.max_tokens == 1) return "it is written for 1 row";
  return format_text("it is written for {} to {} rows", kernel.min_tokens, kernel.max_tokens);
}

std::optional<Rejection> precision_rejection(const KernelInfo& kernel, const Problem& problem,
                                             const SelectionRules& rules) {
  const bool linear = is_linear(problem.op);
  const bool by_flag = linear && rules.activation_bits.has_value();
  const int floor = activation_floor(problem, rules);
  if (kernel.activation_bits >= floor) {
    if (!kernel.requantizes || by_flag) return std::nullopt;
    return Rejection{
        &kernel, {Cause::checkpoint, "it also rounds the weights, which needs --activation-bits"}};
  }
  std::string reason =
      format_text("it rounds activations to {} bits, and ", kernel.activation_bits);
  if (by_flag) {
    reason += format_text("--activation-bits is {}", floor);
  } else if (linear) {
    reason += format_text("the checkpoint declares {} for this layer", floor);
  } else {
    reason += "only linear layers may";
  }
  return Rejection{&kernel, {Cause::checkpoint, std::move(reason)}, by_flag};
}

// The candidates for one problem.
class Contest {
 public:
  Contest(const Problem& problem, const SelectionRules& rules) : problem_(problem), rules_(rules) {
    for (const KernelInfo& kernel : rules.catalog) {
      if (kernel.op != problem.op) continue;
      if (auto rejected = rejection(kernel, problem, rules)) {
        excluded_.push_back(std::move(*rejected));
      } else {
        eligible_.push_back(&kernel);
      }
    }
    std::vector<int> ends = token_buckets(kLargestComparedRows);
    ends.push_back(kAnyTokens);
    for (const KernelInfo* kernel : eligible_) {
      if (kernel->min_tokens > 1) ends.push_back(kernel->min_tokens - 1);
      ends.push_back(kernel->max_tokens);
    }
    for (const int last : std::set<int>(ends.begin(), ends.end())) {
      bands_.push_back({bands_.empty() ? 1 : bands_.back().last + 1, last});
    }
    const auto measured = rules.timings.find(problem_key(problem));
    if (measured == rules.timings.end()) return;
    for (Band& band : bands_) add_times(measured->second, band);
  }

  const std::vector<Band>& bands() const { return bands_; }
  const std::vector<const KernelInfo*>& eligible() const { return eligible_; }

  // Lower is better, and infinite when the layout leaves a band unserved. Logarithms weigh a factor
  // of two in decode like a factor of two in prefill.
  double score(Layout layout) const {
    double sum = 0;
    for (const Band& band : bands_) {
      const KernelInfo* best = built_in(layout, band);
      if (best == nullptr) return std::numeric_limits<double>::infinity();
      sum += is_forced(*best) ? -kPlainCost : std::log(std::max(cost(*best, band), 1e-6));
    }
    return sum;
  }

  Selection selection(Layout layout) const {
    Selection result{layout, {}, {}};
    for (auto first = bands_.begin(); first != bands_.end();) {
      const KernelInfo* best = winner(layout, *first);
      const auto end = std::find_if(first, bands_.end(),
                                    [&](const Band& band) { return winner(layout, band) != best; });
      result.choices.push_back(choice(*best, {first, end}));
      first = end;
    }
    return result;
  }

  Selection no_selection() const {
    Selection result{Layout::none, {}, excluded_};
    for (const KernelInfo* kernel : eligible_) {
      const bool all_rows = covers(*kernel, {1, kAnyTokens});
      result.unserved.push_back(
          {kernel, all_rows ? Refusal{Cause::build, "no kernel reads its layout for the tied layer"}
                            : Refusal{Cause::rows, rows_served(*kernel)}});
    }
    return result;
  }

 private:
  bool is_forced(const KernelInfo& kernel) const { return rules_.forced.contains(kernel.name); }

  double cost(const KernelInfo& kernel, const Band& band) const {
    if (kernel.cost == nullptr) return kPlainCost;
    return kernel.cost(problem_, band.compared_rows(), rules_.device);
  }

  void add_times(const ProblemTimes& measured, Band& band) const {
    const auto above = measured.upper_bound(band.last);
    if (above == measured.begin() || std::prev(above)->first < band.first) return;
    const auto& [rows, times] = *std::prev(above);
    band.timed_rows = rows;
    for (const KernelInfo* kernel : eligible_) {
      const auto time = times.find(kernel->name);
      if (time != times.end() && covers(*kernel, band)) band.times[kernel] = time->second;
    }
  }

  // By the estimates.
  const KernelInfo* built_in(Layout layout, const Band& band) const {
    const auto rank = [&](const KernelInfo& kernel) {
      return std::pair(!is_forced(kernel), cost(kernel, band));
    };
    const KernelInfo* best = nullptr;
    for (const KernelInfo* kernel : eligible_) {
      if (kernel->layout != layout || !covers(*kernel, band)) continue;
      if (best == nullptr || rank(*kernel) < rank(*best)) best = kernel;
    }
    return best;
  }

  // A time cannot be compared with an estimate, so only a kernel that was timed can be overtaken.
  const KernelInfo* winner(Layout layout, const Band& band) const {
    const KernelInfo* best = built_in(layout, band);
    if (!band.times.contains(best) || is_forced(*best)) return best;
    double to_beat = band.times.at(best) - head_start_microseconds(*best);
    for (const auto& [kernel, time] : band.times) {
      if (kernel->layout != layout || time >= to_beat) continue;
      best = kernel;
      to_beat = time;
    }
    return best;
  }

  bool is_decided_by_times(Layout layout, const Band& band) const {
    return band.times.size() > 1 && band.times.contains(built_in(layout, band));
  }

  Rejection why_it_lost(const KernelInfo& loser, const KernelInfo& best,
                        std::span<const Band> bands) const {
    const auto band = std::find_if(bands.begin(), bands.end(),
                                   [&](const Band& each) { return covers(loser, each); });
    if (band == bands.end()) return {&loser, {Cause::rows, rows_served(loser)}};
    if (is_forced(best)) {
      return {&loser, {Cause::slower, format_text("--kernel forces {}", best.name)}, true};
    }
    if (loser.layout != best.layout) {
      return {&loser,
              {Cause::slower, "it reads another layout, which serves all row counts less well"}};
    }
    if (is_decided_by_times(best.layout, *band)) {
      const std::string rows = rows_text(band->timed_rows);
      return {&loser,
              {Cause::slower,
               band->times.contains(&loser)
                   ? format_text("a measured {:.1f} us against {:.1f} at {}",
                                 band->times.at(&loser), band->times.at(&best), rows)
                   : format_text(
                         "it was not timed at {}, and is estimated to be slower than one that was",
                         rows)}};
    }
    if (loser.cost == nullptr) return {&loser, {Cause::slower, "it is the plain fallback"}};
    return {&loser,
            {Cause::slower,
             format_text("an estimated {:.1f} us against {:.1f} at {}", cost(loser, *band),
                         cost(best, *band), rows_text(band->compared_rows()))}};
  }

  KernelChoice choice(const KernelInfo& best, std::span<const Band> bands) const {
    KernelChoice result{&best, bands.front().first, bands.back().last, {}, excluded_};
    bool contested = false;
    for (const KernelInfo* kernel : eligible_) {
      if (kernel == &best) continue;
      result.rejected.push_back(why_it_lost(*kernel, best, bands));
      contested |= result.rejected.back().refusal.cause == Cause::slower;
    }
    if (is_forced(best)) {
      result.reason = "forced by --kernel";
    } else if (result.rejected.empty()) {
      result.reason = "the only kernel of this operation";
    } else if (is_decided_by_times(best.layout, bands.front())) {
      result.reason =
          format_text("the fastest, at a measured {:.1f} us for {}", bands.front().times.at(&best),
                      rows_text(bands.front().timed_rows));
    } else if (best.cost == nullptr) {
      result.reason = "the plain kernel, since no tuned one can serve here";
    } else if (contested) {
      result.reason =
          format_text("the fastest, at an estimated {:.1f} us for {}", cost(best, bands.front()),
                      rows_text(bands.front().compared_rows()));
    } else {
      result.reason = "the only kernel that can serve here";
    }
    return result;
  }

  const Problem& problem_;
  const SelectionRules& rules_;
  std::vector<const KernelInfo*> eligible_;
  std::vector<Rejection> excluded_;
  std::vector<Band> bands_;
};

}  // namespace

int activation_floor(const Problem& problem, const SelectionRules& rules) {
  if (!is_linear(problem.op)) return 16;
  return rules.activation_bits.value_or(problem.weight.format.activation_bits);
}

std::optional<Rejection> rejection(const KernelInfo& kernel, const Problem& problem,
                                   const SelectionRules& rules) {
  if (auto refused = refusal(kernel, problem, rules.device)) {
    return Rejection{&kernel, std::move(*refused)};
  }
  if (rules.built && !rules.built->contains(kernel.name)) {
    return Rejection{
        &kernel,
        {Cause::build, format_text("this build lacks it for {}", rules.device.architecture)}};
  }
  if (const auto failed = rules.failed.find(kernel.name); failed != rules.failed.end()) {
    return Rejection{&kernel, {Cause::self_check, "it failed its self-check: " + failed->second}};
  }
  return precision_rejection(kernel, problem, rules);
}

std::string_view Rejection::cause_name() const {
  constexpr std::string_view kNames[] = {"device", "checkpoint", "build",
                                         "rows",   "slower",     "self-check"};
  return by_flag ? "flag" : kNames[static_cast<int>(refusal.cause)];
}

const KernelInfo& Selection::kernel_for(int rows) const {
  for (const KernelChoice& choice : choices) {
    if (rows <= choice.max_tokens) return *choice.kernel;
  }
  fail("no kernel was selected for {} rows", rows);
}

std::vector<KernelChoice> Selection::up_to(int rows) const {
  std::vector<KernelChoice> result;
  for (const KernelChoice& choice : choices) {
    if (choice.min_tokens > rows) break;
    result.push_back(choice);
    result.back().max_tokens = std::min(choice.max_tokens, rows);
  }
  return result;
}

std::vector<Selection> select_kernels(std::span<const Problem> problems,
                                      const SelectionRules& rules) {
  std::vector<Contest> contests;
  contests.reserve(problems.size());
  for (const Problem& problem : problems) contests.emplace_back(problem, rules);

  std::optional<Layout> layout;
  double best_score = std::numeric_limits<double>::infinity();
  for (const KernelInfo* kernel : contests.front().eligible()) {
    double score = 0;
    for (const Contest& contest : contests) score += contest.score(kernel->layout);
    if (score < best_score) {
      best_score = score;
      layout = kernel->layout;
    }
  }
  std::vector<Selection> selections;
  selections.reserve(contests.size());
  for (const Contest& contest : contests) {
    selections.push_back(layout ? contest.selection(*layout) : contest.no_selection());
  }
  return selections;
}

std::vector<Selection> select_kernels(const ModelNeeds& needs, const SelectionRules& rules) {
  const std::vector<Operation>& operations = needs.operations;
  const int count = static_cast<int>(operations.size());
  std::vector<Selection> selections(count);
  for (int owner = 0; owner < count; ++owner) {
    if (operations[owner].tied_to) continue;
    std::vector<int> readers;
    std::vector<Problem> problems;
    for (int index = owner; index < count; ++index) {
      if (operations[index].tied_to.value_or(index) != owner) continue;
      readers.push_back(index);
      problems.push_back(operations[index].problem);
    }
    std::vector<Selection> selected = select_kernels(problems, rules);
    for (size_t i = 0; i < readers.size(); ++i) selections[readers[i]] = std::move(selected[i]);
  }
  return selections;
}

void require_kernels(const ModelNeeds& needs, std::span<const Selection> selections) {
  for (size_t index = 0; index < selections.size(); ++index) {
    if (!selections[index].choices.empty()) continue;
    std::string reasons;
    for (const Rejection& rejected : selections[index].unserved) {
      reasons += format_text("{}: {}; ", rejected.kernel->name, rejected.refusal.reason);
    }
    fail("no kernel can compute {} at every row count: {}try another --device",
         needs.operations[index].name, reasons.empty() ? "none is written; " : reasons);
  }
}

std::vector<int> compared_rows(const Problem& problem, const SelectionRules& rules, int limit) {
  const Contest contest(problem, rules);
  std::vector<int> rows;
  for (const Band& band : contest.bands()) {
    if (band.first <= limit) rows.push_back(std::min(band.last, limit));
  }
  return rows;
}

}  // namespace nybble
