#include "kernels/selftest/conformance.h"

#include <algorithm>
#include <deque>
#include <future>
#include <set>
#include <thread>

#include "base/error.h"
#include "kernels/catalog/kernel_fault.h"
#include "kernels/selftest/cases.h"
#include "kernels/timing/workload.h"

namespace nybble {
namespace conformance {
namespace {

// On a GPU any intermediate may pass through BF16, as it does in transformers, and a sigmoid may
// come from tanh.approx. The CPU stays in FP32, and its figure allows for thousands of steps.
Precision precision_of(const KernelInfo& kernel, const Case& one, const DeviceInfo& device) {
  Precision precision{
      .operand = 0x1p-8, .sigmoid = 0x1p-11, .angle = 0x1p-23, .bf16_weights = true};
  if (kernel.device == DeviceKind::cpu && kernel.matrix_unit != MatrixUnit::bf16) {
    precision = {.operand = 0x1p-15, .sigmoid = 0x1p-20};
  }
  if (kernel.op == LinearArgs::kOp && kernel.activation_bits == 8) {
    precision.activations =
        kernel.matrix_unit == MatrixUnit::int8 ? Activations::int8_groups : Activations::e4m3;
  }
  if (kernel.requantizes || (kernel.op == AttentionArgs::kOp && kernel.activation_bits == 8))
    precision.activations = Activations::requantized;
  if (kernel.matrix_unit == MatrixUnit::fp4) {
    constexpr Activations kSums[] = {Activations::nvfp4, Activations::nvfp4_twice,
                                     Activations::nvfp4_thrice};
    precision.activations = kSums[fp4_terms(kernel.activation_bits) - 1];
  }
  precision.rounds_accumulators = kernel.rounds_accumulators;
  precision.saves_snapshots = kernel.saves_snapshots;
  const Neighbors neighbors{.norm = true,
                            .sibling = one.sibling ? &*one.sibling : nullptr,
                            .next = one.next ? &*one.next : nullptr,
                            .down = one.down ? &*one.down : nullptr};
  precision.fusions = fusions(kernel, one.problem, neighbors, one.num_tokens, device);
  return precision;
}

// Decode steps are replayed from graphs, and no step has more sequences than this in the cases.
constexpr int kMaxGraphTokens = 64;

std::unique_ptr<Trial> prepare(const Case& one, const Precision& precision) {
  auto trial = std::make_unique<Trial>();
  Random random(one.name);
  one.prepare(*trial, random, precision);
  return trial;
}

CheckResult check(Backend& backend, const KernelInfo& kernel, const Case& one, const Trial& trial,
                  Repeat repeat) {
  const Findings findings = run_trial(backend, kernel, one.problem, trial, repeat);
  return {std::string(kernel.name), one.name, findings.detail.empty(), findings.worst_error,
          findings.detail};
}

// Keeps the remainder, on which a kernel's tails and refusals depend.
int shrink(int size, int whole_part, int period) {
  return std::min(size, whole_part + size % period);
}

void shrink(WeightDesc& weight) {
  weight.size_k = shrink(weight.size_k, 1280, 256);
  for (int& size : weight.part_sizes) size = shrink(size, 128, 128);
}

void shrink(AttentionShape& shape) {
  shape.window = shrink(shape.window, 32, 32);
  if (shape.kv_heads <= 2) return;
  shape.query_heads = 2 * shape.query_heads / shape.kv_heads;
  shape.kv_heads = 2;
}

void shrink(DeltaShape& shape) {
  if (shape.key_heads > 2) shape = {2, 2 * shape.value_heads / shape.key_heads, shape.sigmoid_gate};
}

void shrink(StateSpaceShape& shape) {
  shape.groups = std::min(shape.groups, 2);
  shape.heads = std::min(shape.heads, 2 * shape.groups);
  shape.heads -= shape.heads % shape.groups;
}

void shrink(StreamsShape& shape) { shape.count = std::min(shape.count, 2); }
void shrink(NgramShape& /*shape*/) {}
void shrink(DilatedConvShape& shape) { shape.channels = shrink(shape.channels, 1024, 1024); }
void shrink(IndexShape& shape) { shape.budget = shrink(shape.budget, 16, 16); }
void shrink(SparseShape& shape) {
  shrink(shape.attention);
  shape.budget = shrink(shape.budget, 16, 16);
}

void shrink(RelativeShape& shape) {
  shrink(shape.attention);
  shape.extent = shrink(shape.extent, 32, 32);
}
void shrink(ConvolvedHeads& shape) {
  shape.query_heads = std::min(shape.query_heads, 3);
  shape.kv_heads = std::min(shape.kv_heads, 2);
}

void shrink(BlockConvShape& shape) { shape.width = shape.group * std::min(shape.groups(), 20); }
void shrink(TopTokensShape& shape) { shape.vocab = shrink(shape.vocab, 2048, 1024); }
void shrink(ChoiceShape& /*shape*/) {}
void shrink(PatchShape& shape) { shape.table_side = std::min(shape.table_side, 5); }
void shrink(PatchHeads& shape) { shape.heads = std::min(shape.heads, 2); }

// A case, and the kernels that share one preparation of it.
struct Job {
  const Case* one;
  Precision precision;
  std::vector<const KernelInfo*> kernels;
};

bool takes(const KernelInfo& kernel, const Case& one, const DeviceInfo& device) {
  return kernel.op == one.problem.op() && !refusal(kernel, one.problem, device) &&
         serves(kernel, one.problem, one.num_tokens, device);
}

std::vector<const KernelInfo*> runnable_kernels(const Backend& backend,
                                                const ConformanceOptions& options) {
  const DeviceInfo& device = backend.device();
  std::vector<const KernelInfo*> kernels;
  for (const KernelInfo& kernel :
       options.kernels.empty() ? kernels_for(device.kind) : options.kernels) {
    if (!options.excluded.empty() && kernel.name.find(options.excluded) != std::string::npos)
      continue;
    const bool fits = (kernel.needs & ~device.features) == 0 &&
                      kernel.shared_bytes <= device.shared_bytes_per_block;
    if (fits && backend.find_launcher(kernel.name) != nullptr) kernels.push_back(&kernel);
  }
  return kernels;
}

std::vector<Job> list_jobs(const std::vector<Case>& cases,
                           const std::vector<const KernelInfo*>& kernels, const DeviceInfo& device,
                           const ConformanceOptions& options) {
  std::vector<Job> jobs;
  for (const Case& one : cases) {
    if (options.quick && !one.quick) continue;
    for (const KernelInfo* kernel : kernels) {
      const std::string name = format_text("{}/{}", kernel->name, one.name);
      if (name.find(options.filter) == std::string::npos || !takes(*kernel, one, device)) continue;
      const Precision precision = precision_of(*kernel, one, device);
      auto job = std::find_if(jobs.begin(), jobs.end(), [&](const Job& other) {
        return other.one == &one && other.precision == precision;
      });
      if (job == jobs.end()) job = jobs.insert(job, {&one, precision, {}});
      job->kernels.push_back(kernel);
    }
  }
  return jobs;
}

}  // namespace
}  // namespace conformance

using namespace conformance;

std::string describe(const CheckResult& result) {
  return format_text("{}  {}/{}  worst {:.3g}{}{}", result.passed ? "ok  " : "FAIL", result.kernel,
                     result.case_name, result.worst_error, result.detail.empty() ? "" : "  ",
                     result.detail);
}

Problem self_check_problem(const Problem& problem) {
  Problem small = problem;
  std::visit(
      []<class P>(P& each) {
        if constexpr (requires { each.weight; }) shrink(each.weight);
        if constexpr (requires { each.shape; }) shrink(each.shape);
        if constexpr (std::is_same_v<P, SampleProblem> || std::is_same_v<P, ScaleProblem> ||
                      std::is_same_v<P, AllGatherProblem>) {
          each.width = shrink(each.width, 8192, 256);
        } else if constexpr (std::is_same_v<P, ExpertLinearProblem>) {
          each.route.routed = std::min(each.route.routed, 3);
          each.route.top_k = std::min(each.route.top_k, 2);
          each.weight.experts = each.route.experts();
        }
      },
      small);
  return small;
}

CheckResult check_kernel(Backend& backend, const KernelInfo& kernel, const Problem& problem) {
  if (const auto refused = refusal(kernel, problem, backend.device())) {
    return {std::string(kernel.name), "self-check", false, 0, refused->reason};
  }
  Problem small = self_check_problem(problem);
  if (refusal(kernel, small, backend.device())) small = problem;

  // Its fewest tokens, and enough more for a ragged second tile where it takes that many.
  const int limit = kernel.token_limit != nullptr ? kernel.token_limit(small, backend.device())
                                                  : kernel.max_tokens;
  std::vector<Case> cases;
  for (const int num_tokens :
       std::set{kernel.min_tokens, std::clamp(limit, kernel.min_tokens, kernel.min_tokens + 66)}) {
    cases.push_back(
        std::visit([&](const auto& each) { return self_check_case(each, num_tokens); }, small));
  }
  if (const auto drafts = drafts_case(small); drafts && kernel.min_tokens == 1)
    cases.push_back(*drafts);
  CheckResult result;
  for (const Case& one : cases) {
    const double earlier = result.worst_error;
    result = check(backend, kernel, one, *prepare(one, precision_of(kernel, one, backend.device())),
                   Repeat::never);
    result.worst_error = std::max(result.worst_error, earlier);
    if (!result.passed) break;
  }
  return result;
}

ConformanceSummary run_conformance(Backend& backend, const ConformanceOptions& options,
                                   const std::function<void(const CheckResult&)>& on_result) {
  std::vector<Case> cases;
  Ops::for_each([&]<class P>(const P& /*problem*/) { add_cases<P>(cases); });
  const std::vector<const KernelInfo*> kernels = runnable_kernels(backend, options);
  const std::vector<Job> jobs = list_jobs(cases, kernels, backend.device(), options);
  size_t checks = 0;
  for (const Job& job : jobs) checks += job.kernels.size();
  if (options.on_start) options.on_start(checks);

  ConformanceSummary summary;
  const auto report = [&](const CheckResult& result) {
    ++(result.passed ? summary.passed : summary.failed);
    on_result(result);
  };

  // Other threads prepare the next few trials while this one runs kernels.
  const size_t ahead = options.threads > 0
                           ? options.threads
                           : std::clamp(std::thread::hardware_concurrency(), 1U, 32U);
  std::deque<std::future<std::unique_ptr<Trial>>> pending;
  std::set<const KernelInfo*> checked;
  auto next = jobs.begin();
  for (const Job& job : jobs) {
    for (; next != jobs.end() && pending.size() < ahead; ++next) {
      pending.push_back(
          std::async(std::launch::async, prepare, std::cref(*next->one), next->precision));
    }
    const std::unique_ptr<Trial> trial = pending.front().get();
    pending.pop_front();
    const Repeat repeat =
        trial->size.num_tokens <= kMaxGraphTokens ? Repeat::graph : Repeat::launch;
    for (const KernelInfo* kernel : job.kernels) {
      try {
        CheckResult result = check(backend, *kernel, *job.one, *trial, repeat);
        if (options.times_small_kernels && result.passed && !checked.contains(kernel) &&
            !Workload::supports(job.one->problem)) {
          result.microseconds = time_trial(backend, *kernel, job.one->problem, *trial);
        }
        report(result);
      } catch (const KernelFault& fault) {
        report({std::string(kernel->name), job.one->name, false, 0,
                format_text(
                    "{}. No more can be checked in this process; --exclude {} checks the others",
                    fault.what(), kernel->name)});
        return summary;
      }
      checked.insert(kernel);
    }
  }

  for (const KernelInfo* kernel : kernels) {
    if (options.quick || !options.filter.empty() || checked.contains(kernel)) continue;
    report({std::string(kernel->name), "any", false, 0, "it declines every case of the suite"});
  }
  return summary;
}

}  // namespace nybble
