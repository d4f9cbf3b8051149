#include "cli/link_bench.h"

#include "base/json.h"
#include "base/log.h"
#include "cli/model_needs.h"
#include "cli/output.h"
#include "engine/ranks/link_check.h"
#include "engine/ranks/rank_devices.h"
#include "engine/ranks/rank_group.h"

namespace nybble::cli {

void bench_all_reduce(const EngineOptions& options, std::span<const int> token_counts, bool json) {
  if (rank_count(options) == 1 || options.parallel.first_rank_alone)
    fail("--all-reduce needs several ranks; give --tensor-parallel-size 2, and no --one-rank");
  const DescribedModel model = describe_checkpoint(options);
  int width = 0;
  int per_step = 0;
  for (const Operation& operation : model.spec.needs().operations) {
    if (!operation.problem.is<AllReduceProblem>() || operation.drafts) continue;
    width = operation.problem.as<AllReduceProblem>().width;
    per_step += operation.launches();
  }
  const Backends backends = open_ranks(options, open_first_rank(options).backend);
  const bool on_cpu = backends.front()->device().kind == DeviceKind::cpu;
  if (!json) {
    print_line("{} ranks on {}", backends.size(), describe_device(backends.front()->device()));
    print_line("A step has {} all-reduces, of {} columns.\n", per_step, width);
    print_line("{:<8}{:>8}{:>14}{:>14}", "path", "tokens", "each, us", "a step, ms");
  }

  Json rows = Json::array();
  const auto time = [&](RankGroup& group, const char* path, std::string_view kernel) {
    for (const int tokens : token_counts) {
      const double each = time_all_reduce(group, kernel, tokens, width);
      rows.push({{"path", path}, {"tokens", tokens}, {"microseconds", each}});
      if (!json)
        print_line("{:<8}{:>8}{:>14.1f}{:>14.2f}", path, tokens, each, each * per_step / 1e3);
    }
  };
  for (const MailPath path : {MailPath::peer, MailPath::host}) {
    const bool is_asked = options.parallel.path == path;
    const bool on_peers = path == MailPath::peer;
    if (on_cpu ? on_peers : !is_asked && options.parallel.path != MailPath::automatic) continue;
    EngineOptions forced = options;
    forced.parallel.path = path;
    RankGroup group(pointers_to(backends), options.parallel.timeout_seconds);
    try {
      group.connect(forced);
    } catch (const Error& error) {
      if (is_asked || !on_peers || group.is_stuck()) throw;
      log_info("peer memory is not timed: {}", error.what());
      continue;
    }
    time(group, on_peers ? "peer" : "host", on_cpu ? AllReduceArgs::kOp : kOneShotKernel);
    if (group.has_library() && (is_asked || !on_peers)) time(group, "nccl", kLibraryKernel);
  }
  if (!json) return;
  const Json report = {{"ranks", backends.size()},
                       {"width", width},
                       {"all_reduces_per_step", per_step},
                       {"all_reduce", rows}};
  print_line("{}", report.dump());
}

}  // namespace nybble::cli
