#include "engine/startup/tuner.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <utility>

#include "base/log.h"
#include "graph/model_buffers.h"
#include "kernels/selftest/conformance.h"
#include "kernels/timing/stopwatch.h"
#include "kernels/timing/workload.h"

namespace nybble {
namespace {

constexpr double kRunSeconds = 1.5e-3;
// The context before the timed tokens. With none, attention would time little but its launch.
constexpr int kContextTokens = 2048;
// A candidate is given up when a launch has taken this long, and this many times the fastest's...
constexpr double kHopelessMicroseconds = 1000;
constexpr double kHopelessFactor = 4;
// ...unless its estimate at more tokens comes within this factor of the built-in choice's.
constexpr double kHopefulEstimateFactor = 2;

struct Candidate {
  const KernelInfo* kernel;
  std::string excluded;  // why it is timed at no token count
  std::string lagging;   // how far behind it was when last timed, if very far
};

struct Tuner {
  Backend& backend;
  const SelectionRules& rules;
  const MemoryPlan& memory;
  RandomValues values;
  DeviceMemory workspace = backend.allocate(std::max<size_t>(memory.bytes.workspace, 1));

  // The kernels that the device has and that take this problem, even if its precision bars them.
  std::vector<Candidate> candidates_for(const Problem& problem, Layout layout) const {
    std::vector<Candidate> candidates;
    for (const KernelInfo& kernel : rules.catalog) {
      if (kernel.op != problem.op() || backend.find_launcher(kernel.name) == nullptr ||
          refusal(kernel, problem, rules.device)) {
        continue;
      }
      std::string& excluded = candidates.emplace_back(Candidate{&kernel}).excluded;
      if (const auto rejected = rejection(kernel, problem, rules)) {
        excluded = rejected->refusal.reason;
      } else if (kernel.layout != layout) {
        excluded = "it reads another layout";
      }
    }
    return candidates;
  }

  // A wrong kernel may well be the fastest.
  void check(Candidate& candidate, const Problem& problem) const {
    if (!candidate.excluded.empty()) return;
    const CheckResult result = check_kernel(backend, *candidate.kernel, problem);
    if (!result.passed) candidate.excluded = "it failed its self-check: " + result.detail;
  }

  // Empty if it is to be timed.
  std::string why_skip(const Candidate& candidate, const KernelInfo& built_in,
                       const Operation& operation, int num_tokens) const {
    const KernelInfo& kernel = *candidate.kernel;
    if (&kernel == &built_in) return {};
    if (!candidate.excluded.empty()) return candidate.excluded;
    const size_t bytes = planned_workspace(kernel, operation, num_tokens, memory, rules.device);
    if (bytes > memory.bytes.workspace) {
      return format_text("it needs {} of workspace at {} rows, and the plan has {}",
                         size_text(bytes), num_tokens, size_text(memory.bytes.workspace));
    }
    const auto estimate = [&](const KernelInfo& of) {
      return of.cost != nullptr ? of.cost(operation.problem, num_tokens, rules.device) : HUGE_VAL;
    };
    return estimate(kernel) < kHopefulEstimateFactor * estimate(built_in) ? "" : candidate.lagging;
  }

  // The candidates take turns, so that a drifting clock treats them alike.
  Comparison compare(const Operation& operation, const KernelChoice& choice, int num_tokens,
                     std::span<const OpArgs> turns,
                     const std::vector<Candidate>& candidates) const {
    const KernelInfo& built_in = *choice.kernel;
    Comparison comparison{num_tokens, std::string(built_in.name), choice.saved_microseconds()};
    std::list<std::pair<std::string, Stopwatch>> running;
    for (const Candidate& candidate : candidates) {
      if (!serves(*candidate.kernel, operation.problem, num_tokens, rules.device)) continue;
      const std::string name(candidate.kernel->name);
      if (std::string why = why_skip(candidate, built_in, operation, num_tokens); !why.empty()) {
        comparison.skipped[name] = std::move(why);
        continue;
      }
      try {
        running.emplace_back(name,
                             Stopwatch(backend, *backend.find_launcher(name), turns,
                                       {workspace.get(), memory.bytes.workspace}, kRunSeconds));
      } catch (const Error& error) {
        if (candidate.kernel == &built_in) throw;
        comparison.skipped[name] = format_text("it failed to launch: {}", error.what());
      }
    }
    while (!running.empty()) {
      running.remove_if([&](auto& entry) {
        auto& [name, stopwatch] = entry;
        if (stopwatch.lap()) return false;
        comparison.times[name] = std::ceil(100 * stopwatch.microseconds()) / 100;
        return true;
      });
    }
    return comparison;
  }

  static void note_laggards(const Comparison& comparison, std::vector<Candidate>& candidates) {
    for (Candidate& candidate : candidates) {
      const auto time = comparison.times.find(candidate.kernel->name);
      if (time == comparison.times.end()) continue;
      const double factor = time->second / comparison.times.at(comparison.fastest());
      candidate.lagging = time->second > kHopelessMicroseconds && factor > kHopelessFactor
                              ? format_text("it took {:.0f} times as long as the fastest at {}",
                                            factor, rows_text(comparison.num_tokens))
                              : "";
    }
  }

  // Empty where there is nothing to choose between.
  std::vector<Comparison> compare_at_each_size(const Operation& operation,
                                               const Selection& selection) const {
    const Problem& problem = operation.problem;
    std::vector<Candidate> candidates = candidates_for(problem, selection.layout);
    if (candidates.size() < 2) return {};
    if (!Workload::supports(problem)) {
      log_info("{} keeps its built-in choice: tune cannot time this operation", operation.name);
      return {};
    }
    for (Candidate& candidate : candidates) check(candidate, problem);

    const auto shape_of = [&](int num_tokens) {
      return LaunchShape{
          .num_tokens = num_tokens,
          .context_len = std::clamp(memory.max_model_len - num_tokens, 0, kContextTokens)};
    };
    const int limit = memory.token_limit(operation.scope);
    Workload workload(backend, values, problem, selection.layout, shape_of(limit));
    std::vector<Comparison> comparisons;
    for (const int num_tokens : compared_token_counts(problem, rules, limit)) {
      comparisons.push_back(compare(operation, selection.choice_for(num_tokens), num_tokens,
                                    workload.turns(shape_of(num_tokens)), candidates));
      note_laggards(comparisons.back(), candidates);
    }
    return comparisons;
  }
};

}  // namespace

// As in the selector, the built-in choice wins a tie.
const std::string& Comparison::fastest() const {
  const auto best = std::ranges::min_element(times, {}, &KernelTimes::value_type::second);
  return best->second < times.at(built_in) - fusion_credit ? best->first : built_in;
}

double Comparison::ratio() const { return times.at(built_in) / times.at(fastest()); }

std::vector<TunedProblem> tune(const ModelNeeds& needs, Backend& backend,
                               const EngineOptions& options, SelectionRules rules,
                               const std::function<void(const TunedProblem&)>& on_problem) {
  rules.timings.clear();
  rules.forced.clear();
  const Plan plan = make_checked_plan(needs, backend, options, rules);
  const Tuner tuner{backend, rules, plan.memory};

  const std::vector<Operation>& operations = needs.operations;
  std::vector<TunedProblem> problems;
  for (auto operation = operations.begin(); operation != operations.end(); ++operation) {
    const auto is_alike = [&](const Operation& other) {
      return other.problem == operation->problem && other.scope == operation->scope;
    };
    if (std::any_of(operations.begin(), operation, is_alike)) continue;
    TunedProblem tuned{.key = operation->problem.key()};
    for (const Operation& other : operations) {
      if (is_alike(other)) tuned.layers.push_back(other.name);
    }
    tuned.comparisons =
        tuner.compare_at_each_size(*operation, plan.selections[operation - operations.begin()]);
    if (!tuned.comparisons.empty()) on_problem(problems.emplace_back(std::move(tuned)));
  }
  return problems;
}

Timings timings_of(const std::vector<TunedProblem>& problems) {
  Timings timings;
  for (const TunedProblem& problem : problems) {
    for (const Comparison& comparison : problem.comparisons)
      timings[problem.key][comparison.num_tokens] = comparison.times;
  }
  return timings;
}

}  // namespace nybble
