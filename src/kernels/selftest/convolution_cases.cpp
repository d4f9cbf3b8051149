// The cases of short_conv and convolve_heads. The references take each sequence as one span, even
// where a kernel gets it as drafts.
#include "kernels/selftest/cases.h"
#include "kernels/selftest/histories.h"

namespace nybble::conformance {
namespace {

constexpr int kConvReach = kShortTaps - 1;

// Fills the batch's rows of x, and gives it a history that must end with the last of them.
Buffer& add_inputs(Buffer& x, int columns, int channels, const StagedBatch& batch,
                   const BatchSpec& spec, Trial& trial, Random& random) {
  Buffer& history =
      trial.add_matrix(x.name() + " history", Type::bf16, batch.slots * kHistoryRows, channels, 0);
  for (const SequenceSpan& span : batch.spans) {
    for (int at = std::max(0, span.context_len - kConvReach); at < span.context_len; ++at)
      history.set_normal(history_row(span, at), channels, random);
    for (int index = 0; index < span.query_len; ++index) {
      const int row = span.first_token + index;
      const int at = span.context_len + index;
      x.set_normal(row, columns, random);
      if (at < first_remembered(span, spec, kConvReach)) continue;
      for (int channel = 0; channel < channels; ++channel)
        history.expect_exactly(history_row(span, at), channel,
                               to_float(to_bf16(x.get(row, channel))));
    }
  }
  return history;
}

void expect_rows(Buffer& out, const StagedBatch& batch, const auto& row_of) {
  for (const SequenceSpan& span : batch.spans) {
    for (int index = 0; index < span.query_len; ++index) {
      int column = 0;
      for (const auto& [value, spread] : row_of(span, index))
        out.expect(span.first_token + index, column++, value, 0x1p-18 * spread);
    }
  }
}

void prepare_short_conv(int width, bool accumulates, const BatchSpec& spec, Trial& trial,
                        Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  Buffer& x = trial.add_matrix("x", Type::f32, batch.end_token() + 1, width, 8);
  Buffer& out = trial.add_matrix("out", Type::f32, batch.end_token() + 1, width, 8);
  Buffer& taps = trial.add_normal("taps", kShortTaps * width, random, 1, 0);
  Buffer& history = add_inputs(x, width, width, batch, spec, trial, random);
  for (int row = spec.first_token; accumulates && row < batch.end_token(); ++row)
    out.set_normal(row, width, random);
  trial.args = [&, batch, width, accumulates](const Addresses& at) {
    return ShortConvArgs{batch.at(at), at(x),       at(taps), at(history),
                         at(out),      accumulates, width,    x.stride()};
  };
  expect_rows(out, batch, std::bind_front(reference::short_conv, trial.on_host<ShortConvArgs>()));
}

void prepare_convolve_heads(const ConvolvedHeads& shape, const BatchSpec& spec, Trial& trial,
                            Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  const int rows = batch.end_token() + 1;
  const int query_columns = shape.sink_column() + shape.query_heads;
  const int kv_columns = shape.channels() + (shape.dynamic ? shape.kv_heads * kShortTaps : 0);
  Buffer& queries = trial.add_matrix("queries", Type::bf16, rows, query_columns, 8);
  for (int row = spec.first_token; row < batch.end_token(); ++row)
    queries.set_normal(row, query_columns, random);
  Buffer& keys = trial.add_matrix("keys", Type::bf16, rows, kv_columns, 8);
  Buffer& values = trial.add_matrix("values", Type::bf16, rows, kv_columns, 8);
  Buffer& key_history = add_inputs(keys, kv_columns, shape.channels(), batch, spec, trial, random);
  Buffer& value_history =
      add_inputs(values, kv_columns, shape.channels(), batch, spec, trial, random);
  Buffer& key_taps = trial.add_normal("key_taps", kShortTaps * shape.channels(), random, 0.5F, 0);
  Buffer& value_taps =
      trial.add_normal("value_taps", kShortTaps * shape.channels(), random, 0.5F, 0);
  Buffer& query_scale = trial.add_normal("query_scale", shape.gate_column(), random, 0.3F, 1);
  Buffer& state_scale =
      trial.add_normal("state_scale", shape.query_heads * kRelativeRank, random, 0.3F, 1);
  Buffer& out = trial.add_matrix("out", Type::bf16, rows, shape.output().width(), 8);
  // About half the heads are clipped, and growth starts within the contexts.
  const ConvolveHeadsArgs::Numbers numbers{
      .head_limit = 1.03F * std::sqrt(static_cast<float>(shape.head_dim)),
      .state_limit = 4,
      .growth_rate = 0.3F,
      .growth_start = 30,
      .dynamic_factor = 0.2F,
      .epsilon = 1e-2F};
  trial.args = [&, shape, batch, numbers](const Addresses& at) {
    return ConvolveHeadsArgs{.shape = shape,
                             .batch = batch.at(at),
                             .queries = at(queries),
                             .query_stride = queries.stride(),
                             .keys = {at(keys), at(key_taps), at(key_history)},
                             .values = {at(values), at(value_taps), at(value_history)},
                             .kv_stride = keys.stride(),
                             .query_scale = at(query_scale),
                             .state_scale = at(state_scale),
                             .numbers = numbers,
                             .out = at(out),
                             .out_stride = out.stride()};
  };
  expect_rows(out, batch,
              std::bind_front(reference::convolve_heads, trial.on_host<ConvolveHeadsArgs>()));
}

Case make_short_conv(int width, bool accumulates, const BatchSpec& batch) {
  return {format_text("c{}{}-{}", width, accumulates ? "-add" : "", batch.name),
          ShortConvProblem{width}, batch.longest(), true,
          std::bind_front(prepare_short_conv, width, accumulates, batch)};
}

Case make_convolve_heads(const ConvolvedHeads& shape, const BatchSpec& batch, bool quick = true) {
  return {format_text("h{}+{}-d{}{}-{}", shape.query_heads, shape.kv_heads, shape.head_dim,
                      shape.dynamic ? "-dynamic" : "", batch.name),
          ConvolveHeadsProblem{shape}, batch.longest(), quick,
          std::bind_front(prepare_convolve_heads, shape, batch)};
}

}  // namespace

template <>
Case self_check_case(const ShortConvProblem& problem, int num_tokens) {
  return make_short_conv(problem.width, true, history_check(num_tokens));
}

template <>
void add_cases<ShortConvProblem>(std::vector<Case>& cases) {
  for (const BatchSpec& batch : history_batches()) {
    cases.push_back(make_short_conv(520, true, batch));
    cases.push_back(make_short_conv(24, false, batch));
  }
}

template <>
Case self_check_case(const ConvolveHeadsProblem& problem, int num_tokens) {
  return make_convolve_heads(problem.shape, history_check(num_tokens));
}

template <>
void add_cases<ConvolveHeadsProblem>(std::vector<Case>& cases) {
  for (const BatchSpec& batch : history_batches()) {
    cases.push_back(make_convolve_heads({3, 2, 128, true}, batch));
    cases.push_back(make_convolve_heads({2, 1, 24, false}, batch));
    cases.push_back(make_convolve_heads({24, 8, 128, false}, batch, false));
  }
}

}  // namespace nybble::conformance
