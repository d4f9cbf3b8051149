// The cases of attend_depth and gate_messages.
#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

constexpr float kDepthEpsilon = 1e-5F;

// Of sums in FP32, and on a GPU of its exponential.
constexpr double kDepthError = 0x1p-15;

void expect_normed_row(Buffer& out, int token, int column, const reference::NormedRow& row) {
  for (const auto& [value, spread] : row.values)
    out.expect(token, column++, value, kDepthError * (spread + std::abs(value)));
}

// Each three reads have the same sources, and the next three one fewer. With `pairs` the reads are
// as a message gate takes them, and otherwise as a head does.
void prepare_attend_depth(int width, int num_tokens, int sources, int reads, bool pairs,
                          Trial& trial, Random& random, const Precision& /*precision*/) {
  const int rows = num_tokens + 2;
  std::vector<const Buffer*> inputs;
  for (int source = 0; source < sources; ++source) {
    Buffer& x = trial.add_matrix(format_text("source{}", source), Type::f32, rows, width, 8);
    // In some rows the epsilon matters.
    constexpr float kSizes[] = {1, 300, 1e-3F, 0.1F};
    for (int row = 0; row < rows; ++row)
      x.set_normal(row, width, random, kSizes[(row + source) % 4]);
    inputs.push_back(&x);
  }
  Buffer& queries = trial.add_normal("queries", reads * width, random, 1.5F, 0);
  Buffer& weights = trial.add_normal("weights", reads * width, random, 0.4F, 1);
  Buffer& gather = trial.add_array("gather", random.permutation(rows));
  Buffer& out = trial.add_matrix("out", Type::bf16, rows, reads * width, 8);
  Buffer& sizes = trial.add_matrix("sizes", Type::f32, rows, reads, 1);
  Buffer& cleared = trial.add_matrix("cleared", Type::f32, rows, width, 8);
  trial.size.num_tokens = num_tokens;
  trial.args = [&, inputs, width, num_tokens, sources, reads, pairs](const Addresses& at) {
    const auto floats = [&](const Buffer& buffer) -> float* { return at(buffer); };
    AttendDepthArgs args{.count = reads,
                         .epsilon = kDepthEpsilon,
                         .cleared = pairs ? floats(cleared) : nullptr,
                         .num_tokens = num_tokens,
                         .width = width,
                         .stride = cleared.stride(),
                         .out_stride = out.stride(),
                         .size_stride = sizes.stride()};
    if (!pairs) args.gather = at(gather);
    for (int i = 0; i < reads; ++i) {
      DepthRead& read = args.reads[i];
      read = {.count = sources - i / kMaxMessages,
              .query = floats(queries) + i * width,
              .weight = pairs ? nullptr : floats(weights) + i * width,
              .out = static_cast<Bf16*>(at(out)) + i * width,
              .size = pairs ? floats(sizes) + i : nullptr};
      for (int s = 0; s < read.count; ++s) read.sources[s] = at(*inputs[i / kMaxMessages + s]);
    }
    return args;
  };
  const auto args = trial.on_host<AttendDepthArgs>();
  for (int token = 0; token < num_tokens; ++token) {
    for (int i = 0; i < reads; ++i) {
      const reference::NormedRow row = reference::attend_depth(args, i, token);
      expect_normed_row(out, token, i * width, row);
      if (pairs) sizes.expect(token, i, row.size, kDepthError * row.size);
    }
    for (int column = 0; pairs && column < width; ++column)
      cleared.expect_exactly(token, column, 0);
  }
}

void prepare_gate_messages(int width, int num_tokens, int gates, Trial& trial, Random& random,
                           const Precision& /*precision*/) {
  Buffer& pairs = trial.add_matrix("pairs", Type::bf16, num_tokens + 1, 2 * gates * width, 8);
  Buffer& logits = trial.add_matrix("logits", Type::bf16, num_tokens + 1, 2 * gates * width, 8);
  Buffer& sizes = trial.add_matrix("sizes", Type::f32, num_tokens + 1, 2 * gates, 1);
  Buffer& weights = trial.add_normal("weights", gates * width, random, 0.4F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens + 1, gates * width, 8);
  for (int token = 0; token < num_tokens; ++token) {
    pairs.set_normal(token, 2 * gates * width, random);
    logits.set_normal(token, 2 * gates * width, random,
                      token % 3 == 2   ? 60
                      : token % 3 == 1 ? 0.05F
                                       : 1);
    for (int i = 0; i < 2 * gates; ++i)
      sizes.set(token, i, random.uniform(0.3F, 1) * (token % 4 == 3 ? 3e-3F : 1));
  }
  trial.size.num_tokens = num_tokens;
  trial.args = [&, width, num_tokens, gates](const Addresses& at) {
    GateMessagesArgs args{{},    gates,          kDepthEpsilon,  num_tokens,
                          width, pairs.stride(), sizes.stride(), out.stride()};
    for (int i = 0; i < gates; ++i) {
      args.gates[i] = {
          static_cast<Bf16*>(at(pairs)) + 2 * i * width, static_cast<float*>(at(sizes)) + 2 * i,
          static_cast<Bf16*>(at(logits)) + 2 * i * width,
          static_cast<float*>(at(weights)) + i * width, static_cast<Bf16*>(at(out)) + i * width};
    }
    return args;
  };
  const auto args = trial.on_host<GateMessagesArgs>();
  for (int token = 0; token < num_tokens; ++token) {
    for (int i = 0; i < gates; ++i)
      expect_normed_row(out, token, i * width, reference::gate_message(args, i, token));
  }
}

Case make_attend_depth(int width, int num_tokens, int sources, int reads, bool pairs) {
  return {format_text("c{}-r{}-{}of{}{}", width, num_tokens, reads, sources, pairs ? "-pairs" : ""),
          AttendDepthProblem{width}, num_tokens, num_tokens * width < 10000,
          std::bind_front(prepare_attend_depth, width, num_tokens, sources, reads, pairs)};
}

Case make_gate_messages(int width, int num_tokens, int gates) {
  return {format_text("c{}-r{}-x{}", width, num_tokens, gates), GateMessagesProblem{width},
          num_tokens, num_tokens < 50,
          std::bind_front(prepare_gate_messages, width, num_tokens, gates)};
}

}  // namespace

template <>
Case self_check_case(const AttendDepthProblem& problem, int num_tokens) {
  return make_attend_depth(problem.width, num_tokens, num_tokens == 1 ? 5 : 3, 2, num_tokens == 1);
}

template <>
void add_cases<AttendDepthProblem>(std::vector<Case>& cases) {
  for (const bool pairs : {false, true}) {
    cases.push_back(make_attend_depth(2304, 1, 5, kMaxDepthReads, pairs));
    cases.push_back(make_attend_depth(40, 5, 3, 3, pairs));
    cases.push_back(make_attend_depth(kMaxDepthWidth, 2, kMaxDepthSources, 1, pairs));
    cases.push_back(make_attend_depth(1032, 300, 4, 2, pairs));
    cases.push_back(make_attend_depth(24, 200, 3, pairs ? kMaxDepthReads : 4, pairs));
  }
}

template <>
Case self_check_case(const GateMessagesProblem& problem, int num_tokens) {
  return make_gate_messages(problem.width, num_tokens, 2);
}

template <>
void add_cases<GateMessagesProblem>(std::vector<Case>& cases) {
  cases.push_back(make_gate_messages(2304, 1, kMaxMessages));
  cases.push_back(make_gate_messages(40, 5, 2));
  cases.push_back(make_gate_messages(kMaxDepthWidth, 4, 1));
  cases.push_back(make_gate_messages(1032, 300, kMaxMessages));
}

}  // namespace nybble::conformance
