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
// The context before the timed rows. With none, attention would time little but its launch.
constexpr int kPastTokens = 2048;
// A candidate is given up when a launch has taken this long, and this many times the fastest's...
constexpr double kHopelessMicroseconds = 1000;
constexpr double kHopelessFactor = 4;
// ...unless its estimate at more rows comes within this factor of the built-in choice's.
constexpr double kHopefulEstimateFactor = 2;

struct Candidate {
  const KernelInfo* kernel;
  std::string excluded;  // why it is timed at no row count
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
                       const Operation& operation, int rows) const {
    const KernelInfo& kernel = *candidate.kernel;
    if (&kernel == &built_in) return {};
    if (!candidate.excluded.empty()) return candidate.excluded;
    const size_t bytes = planned_workspace(kernel, operation, rows, memory, rules.device);
    if (bytes > memory.bytes.workspace) {
      return format_text("it needs {} of workspace at {} rows, and the plan has {}",
                         size_text(bytes), rows, size_text(memory.bytes.workspace));
    }
    const auto estimate = [&](const KernelInfo& of) {
      return of.cost != nullptr ? of.cost(operation.problem, rows, rules.device) : HUGE_VAL;
    };
    return estimate(kernel) < kHopefulEstimateFactor * estimate(built_in) ? "" : candidate.lagging;
  }

  // The candidates run lap about, so that a drifting clock treats them alike.
  Heat run_heat(const Operation& operation, const KernelChoice& choice, int rows,
                std::span<const OpArgs> turns, const std::vector<Candidate>& candidates) const {
    const KernelInfo& built_in = *choice.kernel;
    Heat heat{rows, std::string(built_in.name), choice.saved_microseconds()};
    std::list<std::pair<std::string, Stopwatch>> running;
    for (const Candidate& candidate : candidates) {
      if (!serves(*candidate.kernel, operation.problem, rows, rules.device)) continue;
      const std::string name(candidate.kernel->name);
      if (std::string why = why_skip(candidate, built_in, operation, rows); !why.empty()) {
        heat.skipped[name] = std::move(why);
        continue;
      }
      try {
        running.emplace_back(name,
                             Stopwatch(backend, *backend.find_launcher(name), turns,
                                       {workspace.get(), memory.bytes.workspace}, kRunSeconds));
      } catch (const Error& error) {
        if (candidate.kernel == &built_in) throw;
        heat.skipped[name] = format_text("it failed to launch: {}", error.what());
      }
    }
    while (!running.empty()) {
      running.remove_if([&](auto& entry) {
        auto& [name, stopwatch] = entry;
        if (stopwatch.lap()) return false;
        heat.times[name] = std::ceil(100 * stopwatch.microseconds()) / 100;
        return true;
      });
    }
    return heat;
  }

  static void note_laggards(const Heat& heat, std::vector<Candidate>& candidates) {
    for (Candidate& candidate : candidates) {
      const auto time = heat.times.find(candidate.kernel->name);
      if (time == heat.times.end()) continue;
      const double factor = time->second / heat.times.at(heat.fastest());
      candidate.lagging = time->second > kHopelessMicroseconds && factor > kHopelessFactor
                              ? format_text("it took {:.0f} times as long as the fastest at {}",
                                            factor, rows_text(heat.rows))
                              : "";
    }
  }

  // Empty where there is nothing to choose between.
  std::vector<Heat> run_heats(const Operation& operation, const Selection& selection) const {
    const Problem& problem = operation.problem;
    std::vector<Candidate> candidates = candidates_for(problem, selection.layout);
    if (candidates.size() < 2) return {};
    if (!Workload::supports(problem)) {
      log_info("{} keeps its built-in choice: tune cannot time this operation", operation.name);
      return {};
    }
    for (Candidate& candidate : candidates) check(candidate, problem);

    const auto shape_of = [&](int rows) {
      return LaunchShape{.num_tokens = rows,
                         .context_len = std::clamp(memory.max_model_len - rows, 0, kPastTokens)};
    };
    const int limit = memory.token_limit(operation.scope);
    Workload workload(backend, values, problem, selection.layout, shape_of(limit));
    std::vector<Heat> heats;
    for (const int rows : compared_rows(problem, rules, limit)) {
      heats.push_back(run_heat(operation, selection.choice_for(rows), rows,
                               workload.turns(shape_of(rows)), candidates));
      note_laggards(heats.back(), candidates);
    }
    return heats;
  }
};

}  // namespace

// As in the selector, the built-in choice wins a tie.
const std::string& Heat::fastest() const {
  const auto best = std::ranges::min_element(times, {}, &KernelTimes::value_type::second);
  return best->second < times.at(built_in) - head_start ? best->first : built_in;
}

double Heat::ratio() const { return times.at(built_in) / times.at(fastest()); }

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
    tuned.heats = tuner.run_heats(*operation, plan.selections[operation - operations.begin()]);
    if (!tuned.heats.empty()) on_problem(problems.emplace_back(std::move(tuned)));
  }
  return problems;
}

Timings timings_of(const std::vector<TunedProblem>& problems) {
  Timings timings;
  for (const TunedProblem& problem : problems) {
    for (const Heat& heat : problem.heats) timings[problem.key][heat.rows] = heat.times;
  }
  return timings;
}

}  // namespace nybble
