#include "kernels/timing/survey.h"

#include <map>

#include "base/error.h"
#include "kernels/catalog/gpu_portable_kernels.h"
#include "kernels/timing/stopwatch.h"

namespace nybble {
namespace {

constexpr double kRunSeconds = 8e-3;
constexpr WeightFormat kAwq = int4_weights(ScaleType::f16, 128, true);
constexpr RouteShape kRoute{256, 8, true};

struct CaseList {
  std::vector<SurveyCase> cases;

  void linear(const std::string& name, const WeightDesc& desc, Epilogue output, int max = 8192) {
    for (const int num_tokens : {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192}) {
      if (num_tokens > max) break;
      cases.push_back({format_text("{} rows={}", name, num_tokens),
                       LinearProblem{desc, output},
                       {num_tokens},
                       static_cast<double>(desc.stored_bytes()),
                       2.0 * num_tokens * desc.size_n() * desc.size_k});
    }
  }

  void experts(const std::string& name, WeightDesc desc, int num_tokens) {
    const double used = expert_load(ExpertLinearProblem{desc, kRoute}, num_tokens).experts;
    const double bytes = used * static_cast<double>(desc.stored_bytes());
    desc.experts = kRoute.experts();
    cases.push_back({format_text("{} rows={}", name, num_tokens),
                     ExpertLinearProblem{desc, kRoute,
                                         desc.interleaved ? Activation::swiglu : Activation::none},
                     {num_tokens},
                     bytes,
                     2.0 * num_tokens * kRoute.slots() * desc.size_n() * desc.size_k});
  }

  void route_and_combine(int size_k, int num_tokens) {
    const std::string name = format_text("rows={}", num_tokens);
    cases.push_back(
        {name, RouteProblem{kRoute}, {num_tokens}, 4.0 * num_tokens * kRoute.experts(), 0});
    cases.push_back({name,
                     CombineProblem{size_k, kRoute},
                     {num_tokens},
                     (2.0 * kRoute.slots() + 8) * num_tokens * size_k,
                     0});
  }

  void attention(KvFormat type, int sequences, int num_tokens, int context_len) {
    const AttentionShape shape{24, 4, 256, 64, true, type};
    const int kv_blocks = sequences * ceil_div(context_len + num_tokens, kKvBlockTokens);
    const int width = shape.query_heads * shape.head_dim;
    cases.push_back(
        {format_text("{} {}x{} past={}", type.key(), sequences, num_tokens, context_len),
         AttentionProblem{shape},
         {num_tokens, sequences, context_len},
         2.0 * kv_blocks * static_cast<double>(shape.block_bytes()),
         4.0 * sequences * num_tokens * (context_len + (num_tokens + 1) / 2.0) * width});
  }

  void gated_delta(int sequences, int num_tokens) {
    const DeltaShape shape{16, 48};
    const int width = shape.width() + shape.value_heads * kDeltaHeadDim;
    cases.push_back({format_text("{}x{}", sequences, num_tokens),
                     GatedDeltaProblem{shape},
                     {num_tokens, sequences, 100},
                     sequences * (8.0 * shape.state_slot_elements() + 2.0 * num_tokens * width),
                     0});
    cases.push_back(
        {format_text("{}x{}", sequences, num_tokens),
         DeltaRuleProblem{shape},
         {num_tokens, sequences},
         sequences * (8.0 * shape.state_slot_elements() + 2.0 * num_tokens * shape.width()),
         0});
  }

  // Ten sixteenths of the input are read.
  void solve_tril(int num_tokens) {
    cases.push_back({format_text("1x{}", num_tokens),
                     SolveTrilProblem{.heads = 48},
                     {num_tokens},
                     4.5 * num_tokens * 48 * kLargestTriangle,
                     0});
  }

  void sample(const std::string& name, const SampleSettings& settings, int num_tokens) {
    constexpr int kVocab = 248320;
    cases.push_back({format_text("{} rows={}", name, num_tokens),
                     SampleProblem{kVocab},
                     {.num_tokens = num_tokens, .sampling = settings},
                     4.0 * num_tokens * kVocab,
                     0});
  }
};

}  // namespace

double SurveyCase::limit_microseconds(const KernelInfo& kernel, const DeviceLimits& limits) const {
  double rate = limits.bf16_flops;
  if (kernel.matrix_unit == MatrixUnit::fp8) rate = limits.fp8_flops;
  if (kernel.matrix_unit == MatrixUnit::fp4)
    rate = limits.fp4_flops / fp4_terms(kernel.activation_bits);
  return 1e6 * std::max(bytes / limits.read_bytes_per_second, flops / rate);
}

std::vector<SurveyCase> survey_cases() {
  CaseList list;
  list.linear("gate_up", {kNvfp4A16Weights, 5120, {17408, 17408}, true}, kSwigluOutput);
  list.linear("down", {kNvfp4A16Weights, 17408, {5120}}, kResidualAdd);
  list.linear("head", {kNvfp4A16Weights, 5120, {248320}}, kF32Output, 32);
  list.linear("8b_gate_up", {kNvfp4A16Weights, 4096, {14336, 14336}, true}, kSwigluOutput);
  list.linear("8b_down", {kNvfp4A16Weights, 14336, {4096}}, kResidualAdd);
  list.linear("nvfp4_out", {kNvfp4A16Weights, 6144, {5120}}, kResidualAdd);
  list.linear("awq_out", {kAwq, 6144, {5120}}, kResidualAdd);
  list.linear("qkvz", {kFp8Weights, 5120, {10240, 6144}}, kBf16Output);
  list.linear("qkv", {kFp8Weights, 5120, {12288, 1024, 1024}}, kBf16Output);
  list.linear("out", {kFp8Weights, 6144, {5120}}, kResidualAdd);
  list.linear("awq_gate_up", {kAwq, 5120, {17408, 17408}, true}, kSwigluOutput);
  list.linear("awq_down", {kAwq, 17408, {5120}}, kResidualAdd);
  list.linear("awq_head", {kAwq, 5120, {248320}}, kF32Output, 32);
  list.linear("awq_8b_gate_up", {kAwq, 4096, {14336, 14336}, true}, kSwigluOutput);
  list.linear("awq_8b_down", {kAwq, 14336, {4096}}, kResidualAdd);
  list.linear("int4_by_32_down", {int4_weights(ScaleType::bf16, 32, false), 17408, {5120}},
              kResidualAdd);
  list.linear("block_fp8_down", {scaled_fp8_weights(128), 17408, {5120}}, kResidualAdd);
  list.linear("router", {kBf16Weights, 2048, {256, 1}}, kF32Output);
  list.linear("ab", {kBf16Weights, 5120, {48, 48}}, kF32Output);
  for (const int num_tokens : {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192}) {
    for (const auto& [name, format] : {std::pair{"moe", kNvfp4A16Weights}, {"moe_awq", kAwq}}) {
      list.experts(format_text("{}_gate_up", name), {format, 2048, {512, 512}, true}, num_tokens);
      list.experts(format_text("{}_down", name), {format, 512, {2048}}, num_tokens);
    }
    list.route_and_combine(2048, num_tokens);
  }
  for (const KvFormat type : {kBf16Kv, kFp8Kv, kNvfp4Kv}) {
    list.attention(type, 1, 1, 1023);
    list.attention(type, 1, 1, 32767);
    list.attention(type, 1, 1, 131071);
    list.attention(type, 32, 1, 1023);
    list.attention(type, 1, 20, 100000);
    list.attention(type, 1, 100, 16384);
    list.attention(type, 1, 512, 30000);
    list.attention(type, 1, 8192, 0);
  }
  list.gated_delta(1, 1);
  list.gated_delta(32, 1);
  for (const int num_tokens : {16, 512, 2048, 8192}) list.gated_delta(1, num_tokens);
  for (const int num_tokens : {64, 8192}) list.solve_tril(num_tokens);
  list.sample("greedy", {}, 1);
  list.sample("plain", {.temperature = 1}, 1);
  list.sample("top_k+top_p", {.temperature = 1, .top_p = 0.95F, .top_k = 20}, 1);
  list.sample("top_p", {.temperature = 1, .top_p = 0.95F}, 1);
  return std::move(list.cases);
}

void Survey::run(const SurveyCase& work, const std::function<bool(const KernelInfo&)>& wanted,
                 const std::function<void(const KernelInfo&, double)>& on_time) {
  const DeviceInfo& device = backend_.device();
  const int num_tokens = work.shape.num_tokens;
  std::map<Layout, Workload> workloads;
  for (const KernelInfo& kernel : kernels_for(device.kind)) {
    const Launcher* launcher = backend_.find_launcher(kernel.name);
    // A plain kernel would take minutes over a long prompt.
    const bool hopeless = kernel.matrix_unit == MatrixUnit::none && num_tokens > 64 &&
                          kernel.op != RouteArgs::kOp && kernel.op != CombineArgs::kOp;
    if (kernel.op != work.problem.op() || launcher == nullptr || hopeless ||
        !serves(kernel, work.problem, num_tokens, device) ||
        refusal(kernel, work.problem, device) || !wanted(kernel)) {
      continue;
    }
    Workload& workload =
        workloads
            .try_emplace(kernel.layout, backend_, values_, work.problem, kernel.layout, work.shape)
            .first->second;
    const std::vector<OpArgs> turns = workload.turns(work.shape);
    const size_t bytes = workspace_bytes(kernel, work.problem, work.shape.size(), device);
    const DeviceMemory workspace = backend_.allocate(bytes + 1);
    Stopwatch stopwatch(backend_, *launcher, turns, {workspace.get(), bytes}, kRunSeconds);
    while (stopwatch.lap()) {
    }
    on_time(kernel, stopwatch.microseconds());
  }
}

}  // namespace nybble
