// Times the candidate kernels of a model's problems, inside the workspace that its plan has.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/startup/planning.h"

namespace nybble {

// One problem at one token count.
struct Comparison {
  int num_tokens = 0;
  std::string built_in;      // always timed
  double fusion_credit = 0;  // microseconds that its fusions save
  KernelTimes times;
  std::map<std::string, std::string> skipped;  // name -> why

  const std::string& fastest() const;
  // The built-in choice's time over the fastest, so at least 1.
  double ratio() const;
};

struct TunedProblem {
  std::string key;
  std::vector<std::string> layers;
  std::vector<Comparison> comparisons;
};

// Covers the problems that have more than one candidate, and calls `on_problem` after each.
// It starts from the built-in choices, whatever `rules` has of timings and forced kernels.
std::vector<TunedProblem> tune(const ModelNeeds& needs, Backend& backend,
                               const EngineOptions& options, SelectionRules rules,
                               const std::function<void(const TunedProblem&)>& on_problem);

Timings timings_of(const std::vector<TunedProblem>& problems);

}  // namespace nybble
