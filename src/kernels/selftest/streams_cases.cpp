// The cases of the operations on several residual streams.
#include <cmath>

#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

// Of FP32 arithmetic with a fast exponential, relative to a spread.
constexpr double kStreamsError = 0x1p-17;
constexpr float kStreamsEpsilon = 1e-5F;

// Each stream has a size of its own, and in some epsilon matters.
void fill_streams(Buffer& buffer, int rows, const StreamsShape& shape, Random& random) {
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < shape.total(); first += shape.width) {
      const float size = random.below(4) == 0 ? 0.003F : random.uniform(0.5F, 3);
      for (int i = 0; i < shape.width; ++i) buffer.set(row, first + i, size * random.normal());
    }
  }
}

void fill_normal(Buffer& buffer, int rows, int width, Random& random, float deviation) {
  for (int row = 0; row < rows; ++row) buffer.set_normal(row, width, random, deviation);
}

void expect_sums(Buffer& buffer, const std::vector<reference::Sum>& sums, int width) {
  for (size_t i = 0; i < sums.size(); ++i)
    buffer.expect(i / width, i % width, sums[i].value, kStreamsError * sums[i].spread);
}

// As a model begins, goes on, ends, and gives its head the last tokens.
enum class StreamsUse : uint8_t { start, layer, end, head };

void prepare_update_streams(const StreamsShape& shape, int num_tokens, StreamsUse use, Trial& trial,
                            Random& random, const Precision& /*precision*/) {
  const int rows = num_tokens + 2;
  Buffer& streams = trial.add_matrix("streams", Type::f32, rows, shape.total(), 8);
  Buffer& normed = trial.add_matrix("normed", Type::bf16, rows, shape.total(), 8);
  Buffer& branch = trial.add_matrix("branch", Type::f32, rows, shape.width, 8);
  Buffer& logits = trial.add_matrix("logits", Type::f32, rows, 3 + shape.count, 0);
  Buffer& weight = trial.add_normal("weight", shape.total(), random, 0.4F, 1);
  Buffer& gather = trial.add_array("gather", random.permutation(rows));
  if (use != StreamsUse::start) fill_streams(streams, rows, shape, random);
  fill_streams(branch, num_tokens, {1, shape.width}, random);
  fill_normal(logits, num_tokens, 3 + shape.count, random, 6);
  trial.args = [&, shape, num_tokens, use](const Addresses& at) {
    UpdateStreamsArgs args{.shape = shape,
                           .num_tokens = num_tokens,
                           .branch_stride = branch.stride(),
                           .logits_stride = logits.stride(),
                           .epsilon = kStreamsEpsilon,
                           .stride = streams.stride()};
    if (use != StreamsUse::start) {
      args.streams = at(streams);
      args.logits = static_cast<const float*>(at(logits)) + 3;
    }
    if (use != StreamsUse::end) {
      args.weight = at(weight);
      args.normed = at(normed);
    }
    if (use == StreamsUse::head) {
      args.gather = at(gather);
    } else {
      args.branch = at(branch);
      args.updated = at(streams);
    }
    return args;
  };
  const auto expected = reference::update_streams(trial.on_host<UpdateStreamsArgs>());
  if (use != StreamsUse::head) expect_sums(streams, expected.updated, shape.total());
  expect_sums(normed, expected.normed, shape.total());
}

void prepare_silu(int width, int num_tokens, Trial& trial, Random& random,
                  const Precision& /*precision*/) {
  Buffer& x = trial.add_matrix("x", Type::f32, num_tokens + 1, width, 8);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens + 1, width, 0);
  fill_normal(x, num_tokens, width, random, 8);
  x.set(0, 0, -1000);
  trial.args = [&, width, num_tokens](const Addresses& at) {
    return SiluArgs{at(x), x.stride(), 0.25F, num_tokens, width, at(out), out.stride()};
  };
  const std::vector<double> expected = reference::silu(trial.on_host<SiluArgs>());
  for (size_t i = 0; i < expected.size(); ++i)
    out.expect(i / width, i % width, expected[i], kStreamsError * std::abs(expected[i]) + 0x1p-100);
}

void prepare_mix_streams(const StreamsShape& shape, int num_tokens, Trial& trial, Random& random,
                         const Precision& /*precision*/) {
  Buffer& normed = trial.add_matrix("normed", Type::bf16, num_tokens + 1, shape.total(), 8);
  Buffer& gates = trial.add_matrix("gates", Type::bf16, num_tokens + 1, shape.total(), 8);
  Buffer& out = trial.add_matrix("out", Type::bf16, num_tokens + 1, shape.width, 8);
  Buffer& zeros = trial.add_matrix("zeros", Type::f32, num_tokens + 1, shape.width, 8);
  fill_normal(normed, num_tokens, shape.total(), random, 1);
  fill_normal(gates, num_tokens, shape.total(), random, 3);
  const bool clears = num_tokens != 2;
  trial.args = [&, shape, num_tokens, clears](const Addresses& at) {
    MixStreamsArgs args{shape,           num_tokens, at(normed), at(gates),
                        normed.stride(), at(out),    at(zeros),  out.stride()};
    if (!clears) args.zeros = nullptr;
    return args;
  };
  expect_sums(out, reference::mix_streams(trial.on_host<MixStreamsArgs>()), shape.width);
  for (int i = 0; clears && i < num_tokens * shape.width; ++i)
    zeros.expect_exactly(i / shape.width, i % shape.width, 0);
}

void prepare_gate_streams(const StreamsShape& shape, int num_tokens, Trial& trial, Random& random,
                          const Precision& /*precision*/) {
  const int total = shape.total();
  Buffer& offer = trial.add_matrix("offer", Type::bf16, num_tokens + 1, total + shape.width, 8);
  Buffer& streams = trial.add_matrix("streams", Type::f32, num_tokens + 1, total, 8);
  Buffer& normed = trial.add_matrix("normed", Type::bf16, num_tokens + 1, total, 8);
  Buffer& key_norm = trial.add_normal("key_norm", total, random, 0.4F, 1);
  Buffer& stream_norm = trial.add_normal("stream_norm", total, random, 0.4F, 1);
  Buffer& taken_norm = trial.add_normal("taken_norm", total, random, 0.4F, 1);
  fill_streams(offer, num_tokens, {shape.count + 1, shape.width}, random);
  fill_streams(streams, num_tokens, shape, random);
  for (int i = 0; num_tokens > 2 && i < shape.width; ++i) offer.set(2, i, 0);
  trial.args = [&, shape, num_tokens](const Addresses& at) {
    return GateStreamsArgs{shape,        num_tokens,      at(offer),       offer.stride(),
                           at(key_norm), at(stream_norm), at(taken_norm),  kStreamsEpsilon,
                           at(streams),  at(normed),      streams.stride()};
  };
  // Each output moves one way with the agreement, so it lies between these two.
  constexpr double kNudge = 0x1p-20;
  const auto low = reference::gate_streams(trial.on_host<GateStreamsArgs>(), -kNudge);
  const auto high = reference::gate_streams(trial.on_host<GateStreamsArgs>(), kNudge);
  const auto expect_between = [&](Buffer& buffer, size_t i, reference::Sum a, reference::Sum b) {
    buffer.expect(i / total, i % total, (a.value + b.value) / 2,
                  std::abs(a.value - b.value) / 2 + kStreamsError * a.spread);
  };
  for (size_t i = 0; i < low.updated.size(); ++i) {
    expect_between(streams, i, low.updated[i], high.updated[i]);
    expect_between(normed, i, low.normed[i], high.normed[i]);
  }
}

template <class P>
Case make_streams_case(const StreamsShape& shape, int num_tokens, auto prepare) {
  return {format_text("{}-r{}", shape.key(), num_tokens), P{shape}, num_tokens, num_tokens < 10,
          std::bind_front(prepare, shape, num_tokens)};
}

Case make_update_streams(const StreamsShape& shape, int num_tokens, StreamsUse use) {
  constexpr const char* kUses[] = {"start", "layer", "end", "head"};
  return {format_text("{}-r{}-{}", shape.key(), num_tokens, kUses[static_cast<int>(use)]),
          UpdateStreamsProblem{shape}, num_tokens, num_tokens < 10,
          std::bind_front(prepare_update_streams, shape, num_tokens, use)};
}

constexpr std::pair<StreamsShape, int> kStreamsCases[] = {
    {{4, 128}, 5}, {{3, 8}, 2}, {{2, 1096}, 3}, {{2, kMaxStreamWidth}, 1}, {{4, 2560}, 70}};

}  // namespace

template <>
Case self_check_case(const UpdateStreamsProblem& problem, int num_tokens) {
  return make_update_streams(problem.shape, num_tokens, StreamsUse::layer);
}

template <>
void add_cases<UpdateStreamsProblem>(std::vector<Case>& cases) {
  for (const auto& [shape, num_tokens] : kStreamsCases) {
    for (const StreamsUse use :
         {StreamsUse::start, StreamsUse::layer, StreamsUse::end, StreamsUse::head})
      cases.push_back(make_update_streams(shape, num_tokens, use));
  }
}

template <>
Case self_check_case(const SiluProblem& problem, int num_tokens) {
  return {format_text("w{}-r{}", problem.width, num_tokens), problem, num_tokens, true,
          std::bind_front(prepare_silu, problem.width, num_tokens)};
}

template <>
void add_cases<SiluProblem>(std::vector<Case>& cases) {
  for (const int width : {5, 320}) cases.push_back(self_check_case(SiluProblem{width}, 3));
}

template <>
Case self_check_case(const MixStreamsProblem& problem, int num_tokens) {
  return make_streams_case<MixStreamsProblem>(problem.shape, num_tokens, prepare_mix_streams);
}

template <>
void add_cases<MixStreamsProblem>(std::vector<Case>& cases) {
  for (const auto& [shape, num_tokens] : kStreamsCases)
    cases.push_back(self_check_case(MixStreamsProblem{shape}, num_tokens));
}

template <>
Case self_check_case(const GateStreamsProblem& problem, int num_tokens) {
  return make_streams_case<GateStreamsProblem>(problem.shape, num_tokens, prepare_gate_streams);
}

template <>
void add_cases<GateStreamsProblem>(std::vector<Case>& cases) {
  for (const auto& [shape, num_tokens] : kStreamsCases)
    cases.push_back(self_check_case(GateStreamsProblem{shape}, num_tokens));
}

}  // namespace nybble::conformance
