// The cases of ops/standalone/delta_rule.h.
#include <algorithm>
#include <cmath>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

constexpr int kDim = kDeltaHeadDim;

enum class Starts : uint8_t { none, narrow, wide };

struct Lengths {
  std::string name;
  std::vector<int> query_lens;
  Starts starts = Starts::none;

  int used() const { return std::accumulate(query_lens.begin(), query_lens.end(), 0); }
  int total() const { return used() + (starts == Starts::none ? 0 : 2); }
  int longest() const { return *std::max_element(query_lens.begin(), query_lens.end()); }

  std::function<PackedSequences(const Addresses&)> stage(Trial& trial) const {
    std::vector<int32_t> narrow{0};
    for (const int each : query_lens) narrow.push_back(narrow.back() + each);
    const Buffer& buffer =
        starts == Starts::wide
            ? trial.add_array("starts", std::vector<int64_t>(narrow.begin(), narrow.end()))
            : trial.add_array("starts", narrow);
    trial.size = {total(), static_cast<int>(query_lens.size())};
    return [&buffer, kind = starts, size = trial.size](const Addresses& at) {
      return PackedSequences{kind == Starts::none ? nullptr : at(buffer).address,
                             kind == Starts::wide, size.sequences, size.num_tokens};
    };
  }
};

struct RuleSpec {
  DeltaShape shape;
  Lengths lengths;
  bool raw = false;  // the kernel has the gates to activate, and the state is value-major, in place
  bool normalized = true;
  bool reads_state = true;
  bool writes_state = true;
  bool parallel_keys = false;
};

// Heads take turns: ordinary decay, almost none, and so fast that exp(-sum) overflows FP32.
float decay_rate(int head) { return head % 3 == 0 ? 0.1F : head % 3 == 1 ? 1e-5F : 16; }

void set_tokens(const RuleSpec& spec, Buffer& q, Buffer& k, Buffer& v, Buffer& g, Buffer& beta,
                Random& random) {
  std::vector<float> shared(spec.shape.key_column());
  for (float& value : shared) value = spec.parallel_keys ? random.normal() : 0;
  for (int row = 0; row < spec.lengths.used(); ++row) {
    const float key_size = spec.normalized ? random.uniform(0.1F, 3) : random.uniform(0.05F, 0.07F);
    const float query_size = random.uniform(0.1F, 3);
    for (size_t i = 0; i < shared.size(); ++i) {
      q.set(row, i, query_size * (shared[i] + random.normal()));
      k.set(row, i, key_size * (shared[i] + (spec.parallel_keys ? 0.05F : 1) * random.normal()));
    }
    v.set_normal(row, size_t{1} * spec.shape.value_heads * kDim, random);
    for (int head = 0; head < spec.shape.value_heads; ++head) {
      g.set(row, head, spec.raw ? random.normal() : -decay_rate(head) * random.uniform(0, 2));
      beta.set(row, head, spec.raw ? 1.5F * random.normal() : random.uniform(0, 1));
    }
    if (row % 50 == 7) g.set(row, 0, spec.raw ? 100 : -HUGE_VALF);
  }
}

void prepare_rule(const RuleSpec& spec, Trial& trial, Random& random, const Precision& precision) {
  const int key_heads = spec.shape.key_heads;
  const int heads = spec.shape.value_heads;
  const auto sequences = spec.lengths.stage(trial);
  const int num_tokens = trial.size.num_tokens;
  const int state_rows = trial.size.sequences * heads * kDim;
  Buffer& q = trial.add_matrix("q", Type::bf16, num_tokens, key_heads * kDim, 8);
  Buffer& k = trial.add_matrix("k", Type::bf16, num_tokens, key_heads * kDim, 16);
  Buffer& v = trial.add_matrix("v", Type::bf16, num_tokens, heads * kDim, 24);
  Buffer& g = trial.add_matrix("g", spec.raw ? Type::bf16 : Type::f32, num_tokens, heads, 1);
  Buffer& beta = trial.add_matrix("beta", spec.raw ? Type::f32 : Type::bf16, num_tokens, heads, 9);
  Buffer& a_log = trial.add_matrix("a_log", Type::f32, 1, heads, 0);
  Buffer& bias = trial.add_normal("dt_bias", heads, random, 0.5F, 0);
  Buffer& before = trial.add_matrix("initial_state", Type::f32, state_rows, kDim, 0);
  Buffer& after =
      spec.raw ? before : trial.add_matrix("final_state", Type::f32, state_rows, kDim, 0);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens, heads * kDim, 0);
  set_tokens(spec, q, k, v, g, beta, random);
  for (int head = 0; head < heads; ++head) a_log.set(0, head, std::log(decay_rate(head)));
  for (int i = 0; spec.reads_state && i < state_rows; ++i) before.set_normal(i, kDim, random, 0.1F);
  trial.args = [&, spec, sequences](const Addresses& at) {
    const auto given = [&](bool wanted, const Buffer& buffer) {
      return wanted ? at(buffer) : Addresses::Pointer{};
    };
    return DeltaRuleArgs{.key_heads = spec.shape.key_heads,
                         .value_heads = spec.shape.value_heads,
                         .sequences = sequences(at),
                         .q = {at(q), q.stride()},
                         .k = {at(k), k.stride()},
                         .v = {at(v), v.stride()},
                         .g = {at(g), g.stride(), !spec.raw},
                         .beta = {at(beta), beta.stride(), spec.raw},
                         .a_log = {given(spec.raw, a_log)},
                         .dt_bias = {given(spec.raw, bias)},
                         .beta_range = spec.raw ? 2.0F : 0.0F,
                         .scale = 0.125F,
                         .normalized = spec.normalized,
                         .initial_state = given(spec.reads_state, before),
                         .final_state = given(spec.writes_state, after),
                         .value_major = spec.raw,
                         .out = at(out)};
  };

  const reference::DeltaResult expected = reference::delta_rule(trial.on_host<DeltaRuleArgs>());
  const auto expect = [&](Buffer& buffer, const std::vector<reference::Sum>& sums, size_t count) {
    const size_t cols = buffer.stride();
    for (size_t i = 0; i < count * cols; ++i) {
      buffer.expect(i / cols, i % cols, sums[i].value,
                    kDeltaDeviations * precision.operand * sums[i].spread);
    }
  };
  expect(out, expected.out, spec.lengths.used());
  if (spec.writes_state) expect(after, expected.state, state_rows);
}

Case make_rule(const RuleSpec& spec, bool quick) {
  return {format_text("h{}x{}-{}{}{}{}{}{}", spec.shape.key_heads,
                      spec.shape.value_heads / spec.shape.key_heads, spec.lengths.name,
                      spec.raw ? "-raw" : "", spec.normalized ? "" : "-unnormalized",
                      spec.reads_state ? "" : "-fresh", spec.writes_state ? "" : "-forgotten",
                      spec.parallel_keys ? "-parallel" : ""),
          DeltaRuleProblem{spec.shape}, spec.lengths.longest(), quick,
          std::bind_front(prepare_rule, spec)};
}

// Odd heads have what nearly parallel keys give: every element close to its row's beta.
void prepare_tril(const SolveTrilProblem& problem, const Lengths& lengths, int heads, Trial& trial,
                  Random& random, const Precision& /*precision*/) {
  const int size = problem.size;
  const bool f32 = problem.f32;
  const auto sequences = lengths.stage(trial);
  Buffer& a = trial.add_matrix("a", Type::f32, lengths.total(), heads * size, 0);
  Buffer& out =
      trial.add_matrix("out", f32 ? Type::f32 : Type::bf16, lengths.total(), heads * size, 0);
  int row = 0;
  for (const int length : lengths.query_lens) {
    for (int i = 0; i < length; ++i, ++row) {
      for (int head = 0; head < heads; ++head) {
        const float beta = random.uniform(0, 1);
        for (int j = 0; j < i % size; ++j) {
          const float noise = random.normal();
          a.set(row, head * size + j, beta * (head % 2 == 0 ? 0.3F * noise : 1 + 0.003F * noise));
        }
      }
    }
  }
  trial.args = [&, heads, size, f32, sequences](const Addresses& at) {
    return SolveTrilArgs{heads, size, sequences(at), at(a), at(out), f32};
  };

  // A BF16 result may come from operands of 16 significant bits.
  const double per_spread = kDeltaDeviations * (f32 ? 0x1p-22 : 0x1p-16);
  const std::vector<reference::Sum> sums = reference::solve_tril(trial.on_host<SolveTrilArgs>());
  const size_t cols = out.stride();
  for (size_t i = 0; i < lengths.used() * cols; ++i) {
    out.expect(i / cols, i % cols, sums[i].value, per_spread * sums[i].spread);
  }
}

Case make_tril(const SolveTrilProblem& problem, const Lengths& lengths, int heads, bool quick) {
  return {
      format_text("{}-{}-h{}-{}", problem.size, problem.f32 ? "f32" : "bf16", heads, lengths.name),
      problem, lengths.longest(), quick, std::bind_front(prepare_tril, problem, lengths, heads)};
}

Lengths ordinary(int num_tokens) {
  return {format_text("r{}", num_tokens), {1, num_tokens}, Starts::wide};
}
Lengths ragged() { return {"ragged", {63, 1, 0, 64, 3, 65, 200, 0}, Starts::wide}; }
Lengths small() { return {"ragged-small", {2, 0, 81}, Starts::narrow}; }

}  // namespace

template <>
Case self_check_case(const DeltaRuleProblem& problem, int num_tokens) {
  return make_rule({problem.shape, ordinary(num_tokens)}, true);
}

template <>
Case self_check_case(const SolveTrilProblem& problem, int num_tokens) {
  return make_tril(problem, ordinary(num_tokens), 2, true);
}

template <>
void add_cases<DeltaRuleProblem>(std::vector<Case>& cases) {
  const auto add = [&](const RuleSpec& spec, bool quick) {
    cases.push_back(make_rule(spec, quick));
  };
  add({{2, 4}, {"decode3", {1, 1, 1}}}, true);
  add({{1, 3}, small()}, true);
  add({.shape = {1, 2}, .lengths = small(), .raw = true}, true);
  add({.shape = {1, 1}, .lengths = {"2x66", {66, 66}}, .normalized = false, .reads_state = false},
      true);
  add({.shape = {1, 5}, .lengths = {"1x20", {20}}, .writes_state = false}, true);
  for (const DeltaShape shape : {DeltaShape{3, 3}, DeltaShape{2, 4}, DeltaShape{1, 9}}) {
    add({shape, ragged()}, false);
    add({.shape = shape, .lengths = ragged(), .raw = true, .reads_state = false}, false);
  }
  add({{16, 48}, {"1x130", {130}}}, false);
  add({.shape = {1, 3}, .lengths = {"1x1000", {1000}}, .parallel_keys = true}, false);
  // No history may be lost, where it fades slowest and the triangles are hardest to solve.
  add({.shape = {1, 2}, .lengths = {"1x32k", {32768}}, .parallel_keys = true}, false);
  // More chunks than a kernel may hold at once, with a sequence on both sides of the cut.
  Lengths crowded{"crowded", std::vector(70, 2), Starts::narrow};
  crowded.query_lens.push_back(300);
  crowded.query_lens.resize(141, 1);
  add({{1, 1}, crowded}, false);
  add({.shape = {1, 1}, .lengths = crowded, .reads_state = false, .writes_state = false}, false);
}

template <>
void add_cases<SolveTrilProblem>(std::vector<Case>& cases) {
  for (const int size : {16, 32, kLargestTriangle}) {
    for (const bool f32 : {false, true}) {
      const SolveTrilProblem problem{size, f32};
      cases.push_back(make_tril(problem, small(), 2, true));
      cases.push_back(make_tril(problem, {"2x70", {70, 70}}, 5, size == kLargestTriangle));
      cases.push_back(make_tril(problem, ragged(), 48, false));
    }
  }
}

}  // namespace nybble::conformance
