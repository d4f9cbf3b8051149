#include "engine/startup/planning.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/files.h"
#include "base/log.h"
#include "engine/startup/rank_plans.h"
#include "engine/startup/tuning_file.h"
#include "graph/forced_kernels.h"
#include "kernels/selftest/conformance.h"

namespace nybble {
namespace {

using CheckedKernels = std::vector<std::pair<const KernelInfo*, Problem>>;

// Checks the plan's kernels that have not been checked yet. Returns whether there were any.
bool check_new_kernels(const ModelNeeds& needs, const Plan& plan, Backend& backend,
                       CheckedKernels& checked, SelectionRules& rules) {
  const size_t known = checked.size();
  for (size_t index = 0; index < plan.selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    const int limit = plan.memory.token_limit(operation.scope);
    for (const KernelChoice& choice : plan.selections[index].up_to(limit)) {
      const KernelInfo& kernel = *choice.kernel;
      std::pair check(&kernel, self_check_problem(operation.problem));
      if (rules.failed.contains(kernel.name)) continue;
      if (std::find(checked.begin(), checked.end(), check) != checked.end()) continue;
      checked.push_back(std::move(check));
      const CheckResult result = check_kernel(backend, kernel, operation.problem);
      if (result.passed) continue;
      log_warning("{} failed its self-check for {} and gives way to the next candidate: {}",
                  kernel.name, operation.name, result.detail);
      rules.failed.emplace(kernel.name, result.detail);
    }
  }
  return checked.size() > known;
}

std::string kernels_text(const std::vector<KernelChoice>& choices) {
  if (choices.size() == 1) return std::string(choices.front().kernel->name);
  std::string text;
  for (const KernelChoice& choice : choices) {
    text += format_text("{}{} [{}-{}]", text.empty() ? "" : ", ", choice.kernel->name,
                        choice.min_tokens, choice.max_tokens);
  }
  return text;
}

double pair_flops(const Operation& attention, const AttentionShape& shape, int bits) {
  return 4.0 * attention.launches() * shape.query_heads * shape.head_dim * bits / 16;
}

ModelWork::Limited limited(const Operation& attention, const AttentionShape& shape, int tokens,
                           int bits) {
  return {tokens, pair_flops(attention, shape, bits),
          2.0 * attention.launches() * static_cast<double>(shape.block_bytes()) / kKvBlockTokens};
}

}  // namespace

SelectionRules selection_rules(const EngineOptions& options, const DeviceInfo& device) {
  const int bits = options.activation_bits.value_or(16);
  if (bits != 16 && bits != 8 && bits != 4) {
    fail("--activation-bits must be auto, 16, 8 or 4, not {}", bits);
  }
  const std::span<const KernelInfo> catalog = kernels_for(device.kind);
  return {.device = device,
          .catalog = catalog,
          .activation_bits = options.activation_bits,
          .forced = parse_forced_kernels(options.forced_kernels, catalog)};
}

SelectionRules selection_rules(const EngineOptions& options, const Backend& backend) {
  SelectionRules rules = selection_rules(options, backend.device());
  rules.built.emplace();
  for (const NamedLauncher& launcher : backend.launchers()) rules.built->emplace(launcher.name);
  const std::filesystem::path file = tuning_path(options.tuning_folder, rules.device);
  if (!options.tuning_folder.empty() && path_exists(file)) {
    rules.timings = read_tuning_file(file, tuning_key(rules.device));
    if (!rules.timings.empty()) log_info("using the kernel times in {}", file.string());
  }
  return rules;
}

MemoryRequest memory_request(const EngineOptions& options) {
  return {options.max_model_len,          options.max_num_seqs,    options.max_num_batched_tokens,
          options.gpu_memory_utilization, options.kv_cache_bytes,  options.graphs,
          options.prefix_caching,         options.offloaded_bytes, options.embedding_on_host};
}

Plan make_plan(const ModelNeeds& needs, const SelectionRules& rules, const MemorySupply& supply,
               const EngineOptions& options) {
  Plan plan{select_kernels(needs, rules), {}};
  require_forced_kernels(needs, plan.selections, rules);
  plan.memory = plan_memory(needs, plan.selections, rules.device, supply, memory_request(options));
  return plan;
}

Plan make_checked_plan(const ModelNeeds& needs, Backend& backend, const EngineOptions& options,
                       SelectionRules& rules) {
  return make_checked_plans(std::array{&needs}, std::array{&backend}, options, rules).front();
}

// The last round checks nothing new, so its cache is sized after every kernel has run once and the
// driver has taken what they need. So are the flag values that a refusal offers.
std::vector<Plan> make_checked_plans(std::span<const ModelNeeds* const> needs,
                                     std::span<Backend* const> ranks, const EngineOptions& options,
                                     SelectionRules& rules) {
  const std::vector<size_t> free_at_start = free_bytes_of(ranks);
  std::vector<CheckedKernels> checked(ranks.size());
  while (true) {
    std::vector<Plan> plans = make_plans(needs, rules, rank_supply(ranks, free_at_start), options);
    const MemoryPlan& memory = plans.front().memory;
    const bool hopeless = memory.bytes.weights + memory.bytes.driver > memory.budget_bytes;
    bool has_checked = false;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      require_kernels(*needs[rank], plans[rank].selections);
      if (hopeless) continue;
      ranks[rank]->bind_thread();
      has_checked |=
          check_new_kernels(*needs[rank], plans[rank], *ranks[rank], checked[rank], rules);
    }
    if (has_checked) continue;
    if (memory.refusal.empty()) return plans;
    throw Error(memory.refusal + spare_gpus_text(ranks.front()->device_count(), options));
  }
}

void describe_plan(const ModelNeeds& needs, const Plan& plan, EngineInfo& info) {
  const MemoryPlan& memory = plan.memory;
  info.max_model_len = memory.max_model_len;
  info.max_num_seqs = memory.max_num_seqs;
  info.max_num_batched_tokens = memory.max_num_batched_tokens;
  info.max_drafts = needs.max_drafts;
  info.kv_cache_tokens = memory.cache_tokens;
  info.resident_weight_bytes = memory.bytes.weights + memory.bytes.experts;
  // Vectors are FP32 here and, as a rule, 16 bits in a checkpoint.
  info.stored_weight_bytes = std::reduce(needs.vector_bytes.begin(), needs.vector_bytes.end()) / 2;

  ModelWork& work = info.work;
  work.weight_bytes_per_step = info.stored_weight_bytes;
  work.state_bytes_per_sequence = needs.state_bytes_per_sequence();
  work.kv_bytes_per_token = needs.kv_bytes_per_token();
  int dense_bits = 16;  // of the last attention, which sparse attention follows
  for (size_t index = 0; index < plan.selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (operation.of_tower()) continue;
    const Problem& problem = operation.problem;
    const size_t stored = problem.weight().stored_bytes();
    if (operation.owns_weight()) info.stored_weight_bytes += operation.count * stored;
    if (operation.drafts) continue;
    if (problem.dense_attention() != nullptr && problem.dense_attention()->causal) {
      const AttentionShape& shape = *problem.dense_attention();
      dense_bits = plan.selections[index].kernel_for(memory.max_num_batched_tokens).activation_bits;
      work.attention_flops_per_pair += pair_flops(operation, shape, dense_bits);
      if (shape.window != 0)
        work.limited_attention.push_back(limited(operation, shape, shape.window, dense_bits));
    }
    if (problem.is<SparseAttentionProblem>()) {
      const auto& [shape, budget] = problem.as<SparseAttentionProblem>().shape;
      work.limited_attention.push_back(
          limited(operation, shape, longest_dense_context(budget), dense_bits));
    }
    if (problem.is<SelectGroupsProblem>()) {
      const IndexShape& shape = problem.as<SelectGroupsProblem>().shape;

      // Only the groups' keys are read.
      work.limited_attention.push_back({0, 0,
                                        1.0 * sizeof(Bf16) * operation.count * shape.head_dim *
                                            (kIndexGroup - 1) / kIndexGroup});
    }
    if (!operation.problem.is_gemm()) continue;
    const size_t bytes = operation.launches() * stored;
    const size_t routed_bytes = bytes / problem.weight().experts * problem.route().routed;
    if (routed_bytes > 0) work.route = problem.route();
    work.routed_expert_bytes += routed_bytes;
    work.weight_bytes_per_step += bytes - routed_bytes;
    if (operation.scope == TokenScope::logits) continue;
    const double matrices_per_token = problem.is<LinearProblem>() ? 1 : held_slots(problem.route());
    const KernelInfo& kernel = plan.selections[index].kernel_for(memory.max_num_batched_tokens);
    const double flops = 2.0 * operation.launches() * matrices_per_token *
                         problem.weight().size_n() * problem.weight().size_k;
    if (kernel.matrix_unit == MatrixUnit::fp4) {
      work.fp4_flops_per_token += flops * fp4_terms(kernel.activation_bits);
    } else {
      (kernel.matrix_unit == MatrixUnit::fp8 ? work.fp8_flops_per_token
                                             : work.bf16_flops_per_token) += flops;
    }
  }
}

void log_plan(const ModelNeeds& needs, const Plan& plan, const DeviceInfo& device) {
  const MemoryPlan& memory = plan.memory;
  // Linear layers of one format that run on the same kernels share a line; all else shares one.
  std::vector<std::pair<std::string, std::string>> groups;  // kernels, and who uses them
  std::vector<std::string> others;
  for (size_t index = 0; index < plan.selections.size(); ++index) {
    const Operation& operation = needs.operations[index];
    if (memory.token_limit(operation.scope) == 0) continue;
    std::string kernels =
        kernels_text(plan.selections[index].up_to(memory.token_limit(operation.scope)));
    if (!operation.problem.is_gemm()) {
      if (std::find(others.begin(), others.end(), kernels) == others.end()) {
        others.push_back(std::move(kernels));
      }
      continue;
    }
    kernels = format_text("{} on {}", format_name(operation.problem.weight().format), kernels);
    const auto group = std::find_if(groups.begin(), groups.end(),
                                    [&](const auto& each) { return each.first == kernels; });
    if (group == groups.end()) {
      groups.emplace_back(std::move(kernels), operation.name);
    } else {
      group->second += ", " + operation.name;
    }
  }
  for (const auto& [kernels, layers] : groups) log_info("{}: {}", layers, kernels);
  std::string line;
  for (const std::string& kernels : others) line += (line.empty() ? "" : "; ") + kernels;
  log_info("other kernels: {}", line);

  log_info("memory: {} of a budget of {} ({})", size_text(memory.bytes.total()),
           size_text(memory.budget_bytes), regions_text(memory.bytes));
  log_info("context {} tokens, {} at once, {} tokens a step, {} KV cache of {} tokens",
           memory.max_model_len, memory.max_num_seqs, memory.max_num_batched_tokens,
           needs.kv_format.name(), memory.cache_tokens);
  if (memory.snapshots() > 0) log_info("the prefix cache has {}", snapshots_text(memory));
  if (const std::string host = host_text(memory); !host.empty()) log_info("host memory: {}", host);
  if (memory.cached_experts > 0) log_info("{}", experts_text(needs, memory));
  if (needs.tower.max_tokens > 0) log_info("{}", images_text(needs.tower, memory));
  if (const std::string margin = margin_text(memory, device); !margin.empty()) {
    log_info("the budget leaves at least {}", margin);
  }
}

}  // namespace nybble
