// nybble selftest
#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/command.h"
#include "cli/output.h"
#include "kernels/open.h"
#include "kernels/selftest/conformance.h"
#include "options/engine_flags.h"

namespace nybble::cli {
namespace {

struct KernelTally {
  std::string name;
  int cases = 0;
  double worst_error = 0;
  std::vector<CheckResult> failures;

  int passed() const { return cases - static_cast<int>(failures.size()); }
};

void record(std::vector<KernelTally>& tallies, const CheckResult& result) {
  auto tally = std::ranges::find(tallies, result.kernel, &KernelTally::name);
  if (tally == tallies.end()) tally = tallies.insert(tally, {result.kernel});
  ++tally->cases;
  if (std::isnan(result.worst_error) || result.worst_error > tally->worst_error) {
    tally->worst_error = result.worst_error;
  }
  if (!result.passed) tally->failures.push_back(result);
}

void print_tally_table(const std::vector<KernelTally>& tallies, const ConformanceSummary& summary) {
  print_line("\n{:<6}{:<36}{:>10}  {}", "", "kernel", "passed", "worst error / tolerance");
  for (const KernelTally& tally : tallies) {
    print_line("{:<6}{:<36}{:>10}  {:.3f}", tally.failures.empty() ? "ok" : "FAIL", tally.name,
               format_text("{}/{}", tally.passed(), tally.cases), tally.worst_error);
  }
  print_line("\n{} passed, {} failed", summary.passed, summary.failed);
}

void print_tally_json(const DeviceInfo& device, const std::vector<KernelTally>& tallies,
                      const ConformanceSummary& summary) {
  Json report = {{"version", version()},
                 {"device", device.name},
                 {"architecture", device.architecture},
                 {"driver", device.driver},
                 {"compiler", device.compiler},
                 {"passed", summary.passed},
                 {"failed", summary.failed}};
  for (const KernelTally& tally : tallies) {
    Json failures = Json::array();
    for (const CheckResult& failure : tally.failures) {
      failures.push({{"case", failure.case_name}, {"detail", failure.detail}});
    }
    report.append("kernels", {{"name", tally.name},
                              {"cases", tally.cases},
                              {"passed", tally.passed()},
                              {"worst_error", tally.worst_error},
                              {"failures", std::move(failures)}});
  }
  print_line("{}", report.dump());
}

class Selftest : public Command {
 public:
  Selftest() : Command("selftest", "Check every kernel on this device against its reference") {}

  std::vector<Flag> flags() override {
    std::vector<Flag> flags = device_flags(device_);
    flags.push_back(
        text_flag("--filter", "TEXT", "Only where KERNEL/CASE contains this", options_.filter));
    flags.push_back(text_flag("--exclude", "TEXT", "Not the kernels whose names contain this",
                              options_.excluded));
    flags.push_back(switch_flag("--quick", "Only the small cases", options_.quick));
    flags.push_back(json_flag(json_));
    return flags;
  }

  int run() override {
    const OpenedBackend opened = open_backend(device_.device, device_.cpu_threads);
    const DeviceInfo& device = opened.backend->device();
    if (!opened.note.empty()) log_info("{}", opened.note);
    if (!json_) print_line("nybble {} selftest\n{}", version(), describe_device(device));
    if (!json_ && !device.driver.empty())
      print_line("{}, built by {}", device.driver, device.compiler);

    options_.threads = device_.cpu_threads;
    std::optional<Progress> progress;
    options_.on_start = [&](size_t checks) {
      progress.emplace("checking the kernels", checks, Progress::Unit::cases);
    };
    std::vector<KernelTally> tallies;
    const ConformanceSummary summary =
        run_conformance(*opened.backend, options_, [&](const CheckResult& result) {
          record(tallies, result);
          if (progress) progress->advance(1);
          if (!result.passed) (json_ ? print_note : print_text)(describe(result) + '\n');
        });
    progress.reset();
    if (tallies.empty()) fail("no kernel or case on this device matches '{}'", options_.filter);
    json_ ? print_tally_json(device, tallies, summary) : print_tally_table(tallies, summary);
    return summary.failed == 0 ? 0 : 1;
  }

 private:
  EngineOptions device_;
  ConformanceOptions options_;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> selftest_command() { return std::make_unique<Selftest>(); }

}  // namespace nybble::cli
