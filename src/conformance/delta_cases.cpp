#include <algorithm>
#include <cmath>

#include "conformance/batches.h"
#include "conformance/cases.h"
#include "core/error.h"
#include "ops/reference.h"

namespace nybble::conformance {
namespace {

struct DeltaSpec {
  DeltaShape shape;
  BatchSpec batch;
  bool parallel_keys = false;  // the triangular system is then at its worst
};

// Heads take turns: ordinary decay, almost none, and so fast that exp(-sum) overflows FP32.
std::vector<float> decay_rates(int heads, Random& random) {
  constexpr float kRates[] = {-0.1F, -2e-4F, -16};
  std::vector<float> rates(heads);
  for (int head = 0; head < heads; ++head) rates[head] = kRates[head % 3] * random.uniform(0.5F, 1);
  return rates;
}

// Fills the inputs and the state of one sequence.
void set_sequence(const DeltaSpec& spec, const SequenceSpan& span, Buffer& qkvz, Buffer& ab,
                  Buffer& ring, Buffer& state, Random& random) {
  const DeltaShape& shape = spec.shape;
  std::vector<float> shared(shape.key_column());
  for (float& value : shared) value = random.normal();
  const auto set_row = [&](Buffer& buffer, size_t row, int cols) {
    buffer.set_normal(row, cols, random);
    for (int i = 0; spec.parallel_keys && i < shape.key_column(); ++i) {
      buffer.set(row, i, shared[i] + 0.5F * random.normal());
      buffer.set(row, shape.key_column() + i, shared[i] + 0.05F * random.normal());
    }
  };

  for (int position = std::max(0, span.past - kConvWidth + 1); position < span.past; ++position) {
    set_row(ring, span.state_slot * kConvWidth + position % kConvWidth, shape.channels());
  }
  for (int row = span.first_row; row < span.first_row + span.rows; ++row) {
    set_row(qkvz, row, shape.width());
    ab.set_normal(row, 2 * shape.value_heads, random, 1.5F);
    if (row % 50 == 7) ab.set(row, random.below(shape.value_heads), 100);  // exp(a) overflows
  }
  const int state_rows = shape.value_heads * kDeltaHeadDim;
  for (int i = 0; span.past > 0 && i < state_rows; ++i) {
    state.set_normal(span.state_slot * state_rows + i, kDeltaHeadDim, random, 0.1F);
  }
}

// The next step reads the last three positions. The ring's other row is the kernel's business.
void expect_ring(const SequenceSpan& span, int channels, const Buffer& qkvz, Buffer& ring) {
  const int end = span.past + span.rows;
  for (int age = 1; age <= kConvWidth; ++age) {
    const int position = end - age;
    const size_t row = span.state_slot * kConvWidth + (position + kConvWidth) % kConvWidth;
    for (int c = 0; c < channels; ++c) {
      if (age == kConvWidth || position < 0) {
        ring.allow_anything(row, c);
      } else if (position >= span.past) {
        ring.expect_exactly(row, c, qkvz.get(span.first_row + position - span.past, c));
      }
    }
  }
}

void prepare_delta(const DeltaSpec& spec, Trial& trial, Random& random,
                   const Precision& precision) {
  const DeltaShape shape = spec.shape;
  const StagedBatch batch(spec.batch, trial, random);
  const int outputs = shape.value_heads * kDeltaHeadDim;
  Buffer& qkvz = trial.add_matrix("qkvz", Type::bf16, batch.end_row() + 1, shape.width(), 8);
  Buffer& ab = trial.add_matrix("ab", Type::f32, batch.end_row() + 1, 2 * shape.value_heads, 1);
  Buffer& conv = trial.add_normal("conv_weight", shape.conv_slot_elements(), random, 0.5F, 0);
  Buffer& rate = trial.add_array("decay_rate", decay_rates(shape.value_heads, random));
  Buffer& bias = trial.add_normal("dt_bias", shape.value_heads, random, 0.5F, 0);
  Buffer& weight = trial.add_normal("norm_weight", kDeltaHeadDim, random, 0.3F, 1);
  Buffer& ring =
      trial.add_matrix("conv_state", Type::bf16, batch.slots * kConvWidth, shape.channels(), 0);
  Buffer& state = trial.add_matrix("state", Type::f32, batch.slots * outputs, kDeltaHeadDim, 0);
  Buffer& out = trial.add_matrix("out", Type::bf16, batch.end_row() + 1, outputs, 8);
  for (const SequenceSpan& span : batch.spans) {
    set_sequence(spec, span, qkvz, ab, ring, state, random);
    expect_ring(span, shape.channels(), qkvz, ring);
  }
  trial.args = [&, shape, batch](const Addresses& at) {
    return GatedDeltaArgs{shape,       batch.at(at), at(qkvz),  qkvz.stride(), at(ab),
                          ab.stride(), at(conv),     at(rate),  at(bias),      at(weight),
                          1e-5F,       at(ring),     at(state), at(out),       out.stride()};
  };

  const reference::DeltaResult expected = reference::gated_delta(trial.on_host<GatedDeltaArgs>());
  const double per_spread = kDeltaDeviations * precision.operand;
  for (size_t i = 0; i < expected.out.size(); ++i) {
    const size_t row = spec.batch.first_row + i / outputs;
    const auto [value, spread] = expected.out[i];
    // The norm's result and silu(z) may each be rounded, and the sigmoid in silu is approximate.
    const double sigmoid = reference::sigmoid(qkvz.get(row, shape.channels() + i % outputs));
    const double relative_error = 2 * precision.operand + precision.sigmoid / sigmoid;
    out.expect(row, i % outputs, value, per_spread * spread + relative_error * std::abs(value));
  }
  const reference::Sum* element = expected.state.data();
  for (const SequenceSpan& span : batch.spans) {
    for (int i = 0; i < outputs; ++i) {
      for (int j = 0; j < kDeltaHeadDim; ++j, ++element) {
        state.expect(span.state_slot * outputs + i, j, element->value,
                     per_spread * element->spread);
      }
    }
  }
}

Case make_delta(const DeltaSpec& spec, bool quick) {
  return {format_text("h{}x{}-{}{}", spec.shape.key_heads,
                      spec.shape.value_heads / spec.shape.key_heads, spec.batch.name,
                      spec.parallel_keys ? "-parallel" : ""),
          {.op = Op::gated_delta, .delta = spec.shape},
          spec.batch.longest(),
          quick,
          std::bind_front(prepare_delta, spec)};
}

}  // namespace

Case delta_case(const Problem& problem, int rows) {
  return make_delta({problem.delta, {format_text("r{}", rows), {{1, 0}, {rows, 5}}, 1}}, true);
}

void add_delta_cases(std::vector<Case>& cases) {
  const BatchSpec lone{"decode1", {{1, 5}}};
  const BatchSpec few{"ragged-short", {{2, 0}, {3, 1}, {1, 2}, {2, 5}, {3, 0}, {1, 0}}, 2};
  const BatchSpec small{"ragged-small", {{2, 1}, {65, 2}}, 1};
  const BatchSpec ragged{"ragged", {{63, 0}, {1, 5}, {64, 1}, {3, 2}, {65, 5}, {200, 0}}, 3};
  const BatchSpec whole{"prefill-128", {{128, 0}}};
  const BatchSpec long_one{"prefill-1000", {{1000, 5}}};
  for (const DeltaShape shape : {DeltaShape{3, 3}, DeltaShape{2, 4}, DeltaShape{1, 3}}) {
    cases.push_back(make_delta({shape, lone}, true));
    cases.push_back(make_delta({shape, decode_batch(6, 9, 3)}, true));
    cases.push_back(make_delta({shape, few}, true));
    cases.push_back(make_delta({shape, small}, shape.key_heads == 1));
    cases.push_back(make_delta({shape, ragged}, false));
    cases.push_back(make_delta({shape, whole, true}, false));
  }
  cases.push_back(make_delta({{1, 3}, long_one}, false));
  cases.push_back(make_delta({{1, 3}, long_one, true}, false));
  // No history may be lost, where it fades slowest and the triangles are hardest to solve.
  cases.push_back(make_delta({{1, 2}, {"prefill-32k", {{32768, 0}}}, true}, false));
  // More chunks than a kernel may hold at once, with a sequence on both sides of the cut.
  BatchSpec crowded{"crowded", {62, {2, 1}}};
  crowded.sequences.insert(crowded.sequences.end(), {{200, 0}, {70, 3}});
  cases.push_back(make_delta({{1, 1}, crowded}, false));
  cases.push_back(make_delta({{2, 6}, decode_batch(40, 300, 0)}, false));
  cases.push_back(make_delta({{16, 48}, decode_batch(4, 9, 0)}, false));
  cases.push_back(make_delta({{16, 48}, {"prefill-130", {{130, 70}}}}, false));
}

}  // namespace nybble::conformance
