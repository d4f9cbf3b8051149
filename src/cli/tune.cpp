// nybble tune
#include <unistd.h>
#include <algorithm>
#include <chrono>
#include <filesystem>
#include <utility>

#include "base/elapsed.h"
#include "base/json.h"
#include "base/log.h"
#include "cli/command.h"
#include "cli/model_needs.h"
#include "cli/output.h"
#include "engine/ranks/rank_devices.h"
#include "engine/startup/tuner.h"
#include "engine/startup/tuning_file.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

struct Worst {
  double ratio = 1;
  std::string place;  // empty if the built-in choice is the fastest everywhere
};

Worst worst_of(const std::vector<TunedProblem>& problems) {
  Worst worst;
  for (const TunedProblem& problem : problems) {
    for (const Comparison& comparison : problem.comparisons) {
      if (comparison.ratio() <= worst.ratio) continue;
      worst = {comparison.ratio(),
               format_text("{} at {}", problem.layers.front(), rows_text(comparison.num_tokens))};
    }
  }
  return worst;
}

// A kernel that is skipped at several neighboring token counts gets one line, with the first
// reason.
void print_skipped(const std::vector<Comparison>& comparisons) {
  for (auto first = comparisons.begin(); first != comparisons.end(); ++first) {
    for (const auto& skip : first->skipped) {
      const auto skips = [&](const Comparison& comparison) {
        return comparison.skipped.contains(skip.first);
      };
      if (first != comparisons.begin() && skips(first[-1])) continue;
      const int last = std::find_if_not(first, comparisons.end(), skips)[-1].num_tokens;
      print_line("  skipped {} at {}: {}", skip.first, rows_text(first->num_tokens, last),
                 skip.second);
    }
  }
}

void print_problem(const TunedProblem& problem) {
  std::string layers;
  for (const std::string& layer : problem.layers) layers += (layers.empty() ? "" : ", ") + layer;
  print_line("\n{}: {}", layers, problem.key);
  print_line("{:>7}  {:<22}{:>10}  {:<22}{:>10}{:>7}  {}", "rows", "built-in", "us", "tuned", "us",
             "ratio", "others");
  for (const Comparison& comparison : problem.comparisons) {
    const std::string& tuned = comparison.fastest();
    std::string others;
    for (const auto& [name, time] : comparison.times) {
      if (name != comparison.built_in && name != tuned)
        others += format_text("  {} {:.1f}", name, time);
    }
    print_line("{:>7}  {:<22}{:>10.1f}  {:<22}{:>10.1f}{:>7.3f}{}", comparison.num_tokens,
               comparison.built_in, comparison.times.at(comparison.built_in), tuned,
               comparison.times.at(tuned), comparison.ratio(), others);
  }
  print_skipped(problem.comparisons);
}

Json problem_json(const TunedProblem& problem) {
  Json comparisons = Json::array();
  for (const Comparison& comparison : problem.comparisons) {
    comparisons.push({{"rows", comparison.num_tokens},
                      {"built_in", comparison.built_in},
                      {"tuned", comparison.fastest()},
                      {"ratio", comparison.ratio()},
                      {"microseconds", comparison.times},
                      {"skipped", comparison.skipped}});
  }
  return {{"problem", problem.key}, {"layers", problem.layers}, {"results", comparisons}};
}

// So that a folder which cannot be written is reported before the timing, not after it.
void prepare_folder(const std::string& folder) {
  if (folder.empty()) fail("there is nowhere to keep the times: set HOME or XDG_CACHE_HOME");
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK) != 0) error = {errno, std::generic_category()};
  if (error) {
    fail("cannot write in {}: {}; set XDG_CACHE_HOME to another folder", folder, error.message());
  }
}

class Tune : public Command {
 public:
  Tune() : Command("tune", "Time the candidate kernels on this device, and remember the fastest") {}

  std::vector<Flag> flags() override { return engine_.after({json_flag(json_)}); }

  int run() override {
    const auto start = std::chrono::steady_clock::now();
    EngineOptions options = engine_.options();
    const std::string folder = std::exchange(options.tuning_folder, {});  // Old times play no part.
    prepare_folder(folder);
    DescribedModel model = describe_checkpoint(options);
    const OpenedBackend opened = open_first_rank(options);
    for (const std::string& note : {model.note, opened.note}) {
      if (!note.empty()) log_info("{}", note);
    }
    if (!options.forced_kernels.empty()) log_info("--kernel changes nothing: all are timed");
    const DeviceInfo& device = opened.backend->device();
    const TuningKey key = tuning_key(device);  // now, in case a build replaces the files meanwhile
    if (!json_)
      print_line("{} on {}", safe_for_terminal(model.spec.info().architecture),
                 describe_device(device));

    const SelectionRules rules = selection_rules(options, *opened.backend);
    const size_t free = opened.backend->free_bytes();
    model.spec.fit_to(rules, measured_supply(device, free, free));
    const std::vector<TunedProblem> problems =
        tune(model.spec.needs(), *opened.backend, options, rules, [&](const TunedProblem& problem) {
          if (!json_) print_problem(problem);
        });
    const std::string path = tuning_path(folder, device);
    update_tuning_file(path, key, timings_of(problems));

    const Worst worst = worst_of(problems);
    if (json_) {
      Json report = {{"device", key.device},
                     {"file", path},
                     {"worst_ratio", worst.ratio},
                     {"problems", Json::array()}};
      for (const TunedProblem& each : problems) report.append("problems", problem_json(each));
      print_line("{}", report.dump());
      return 0;
    }
    const double elapsed = seconds_since(start);
    print_line("\nWorst ratio of built-in to tuned: {:.3f}{}", worst.ratio,
               worst.place.empty() ? "" : ", for " + worst.place);
    print_line("Wrote {} after {:.1f} s", path, elapsed);
    return 0;
  }

 private:
  EngineFlags engine_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> tune_command() { return std::make_unique<Tune>(); }

}  // namespace nybble::cli
