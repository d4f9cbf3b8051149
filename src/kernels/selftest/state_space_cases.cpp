// The cases of state_space.
#include <cmath>

#include "kernels/selftest/batches.h"
#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

// No kernel rounds to BF16 on its way, so this allows for FP32 alone: over some hundreds of steps,
// and for a convolution that cancels.
double state_space_error(const reference::Sum& sum) { return 0x1p-15 * sum.spread + 0x1p-17; }

void prepare_state_space(const StateSpaceShape& shape, const BatchSpec& spec, Trial& trial,
                         Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  const int inner = shape.inner();
  const int channels = shape.channels();
  const int elements = shape.state_slot_elements();
  Buffer& input = trial.add_matrix("input", Type::bf16, batch.end_token() + 1, shape.width(), 8);
  Buffer& out = trial.add_matrix("out", Type::bf16, batch.end_token() + 1, inner, 8);
  Buffer& ring = trial.add_matrix("conv_state", Type::bf16, batch.slots * kConvWidth, channels, 0);
  Buffer& state = trial.add_matrix("state", Type::f32, batch.slots, elements, 0);
  Buffer& conv_weight = trial.add_normal("conv_weight", channels * kConvWidth, random, 0.5F, 0);
  Buffer& conv_bias = trial.add_normal("conv_bias", channels, random, 0.5F, 0);
  Buffer& dt_bias = trial.add_normal("dt_bias", shape.heads, random, 1, -2);
  Buffer& skip = trial.add_normal("skip", shape.heads, random, 0.5F, 1);
  Buffer& norm_weight = trial.add_normal("norm_weight", inner, random, 0.4F, 1);
  std::vector<float> rates(shape.heads);
  for (float& rate : rates) rate = -std::exp(random.uniform(-3, 2));
  Buffer& decay_rate = trial.add_array("decay_rate", rates);

  for (int row = spec.first_token; row < batch.end_token(); ++row) {
    input.set_normal(row, shape.width(), random);
    // A plain softplus would overflow, and so small a gate makes epsilon count.
    if (row % 11 == 5) input.set(row, shape.dt_column() + random.below(shape.heads), 100);
    if (row % 7 == 3) input.set_normal(row, inner, random, 1e-3F);
  }
  const auto ring_row = [](const SequenceSpan& span, int position) {
    return span.state_index * kConvWidth + position % kConvWidth;
  };
  for (const SequenceSpan& span : batch.spans) {
    if (span.context_len > 0) state.set_normal(span.state_index, elements, random, 0.3F);
    for (int at = std::max(0, span.context_len + 1 - kConvWidth); at < span.context_len; ++at) {
      ring.set_normal(ring_row(span, at), channels, random);
    }
  }
  trial.args = [&, shape, batch](const Addresses& at) {
    return StateSpaceArgs{shape,           batch.at(at),    at(input),      input.stride(),
                          at(conv_weight), at(conv_bias),   at(decay_rate), at(dt_bias),
                          at(skip),        at(norm_weight), 1e-5F,          at(ring),
                          at(state),       at(out),         out.stride()};
  };

  const reference::StateSpaceResult expected =
      reference::state_space(trial.on_host<StateSpaceArgs>());
  for (size_t i = 0; i < expected.out.size(); ++i) {
    out.expect(spec.first_token + i / inner, i % inner, expected.out[i].value,
               state_space_error(expected.out[i]));
  }
  for (size_t i = 0; i < expected.state.size(); ++i) {
    state.expect(batch.spans[i / elements].state_index, i % elements, expected.state[i].value,
                 state_space_error(expected.state[i]));
  }
  for (const SequenceSpan& span : batch.spans) {
    for (int index = std::max(0, span.query_len - kConvWidth); index < span.query_len; ++index) {
      for (int channel = 0; channel < channels; ++channel) {
        ring.expect_exactly(ring_row(span, span.context_len + index), channel,
                            input.get(span.first_token + index, inner + channel));
      }
    }
  }
}

Case make_state_space(const StateSpaceShape& shape, const BatchSpec& batch, bool quick) {
  return {format_text("h{}-g{}-d{}-{}", shape.heads, shape.groups, shape.head_dim, batch.name),
          StateSpaceProblem{shape}, batch.longest(), quick,
          std::bind_front(prepare_state_space, shape, batch)};
}

}  // namespace

template <>
Case self_check_case(const StateSpaceProblem& problem, int num_tokens) {
  return make_state_space(problem.shape,
                          {format_text("r{}", num_tokens), {{1, 0}, {num_tokens, 61}}, 1}, true);
}

template <>
void add_cases<StateSpaceProblem>(std::vector<Case>& cases) {
  const BatchSpec ragged{"ragged", {{2, 0}, {1, 70}, {9, 2}, {3, 1}, {5, 0}}, 2};
  for (const StateSpaceShape& shape : {StateSpaceShape{4, 16, 2}, StateSpaceShape{1, 8, 1},
                                       StateSpaceShape{6, 56, 1}, StateSpaceShape{5, 104, 1}}) {
    cases.push_back(make_state_space(shape, decode_batch(5, 300, 1), true));
    cases.push_back(make_state_space(shape, ragged, true));
    cases.push_back(make_state_space(shape, {"prefill", {{300, 0}, {70, 130}}}, false));
  }
  cases.push_back(make_state_space({64, 64, 8}, decode_batch(3, 300, 0), false));
  cases.push_back(make_state_space({64, 64, 8}, {"chunk", {{20, 7}}}, false));
}

}  // namespace nybble::conformance
