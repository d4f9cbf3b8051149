#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <set>
#include <utility>

#include "kernels/selftest/batches.h"
#include "kernels/selftest/cases.h"

namespace nybble::conformance {
namespace {

struct DeltaSpec {
  DeltaShape shape;
  BatchSpec batch;
  bool parallel_keys = false;  // the triangular system is then at its worst
  int snapshot_tokens = 0;     // for a kernel that saves snapshots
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

  for (int position = std::max(0, span.context_len - kConvWidth + 1); position < span.context_len;
       ++position) {
    set_row(ring, span.state_index * kConvWidth + position % kConvWidth, shape.channels());
  }
  for (int row = span.first_token; row < span.first_token + span.query_len; ++row) {
    set_row(qkvz, row, shape.width());
    ab.set_normal(row, 2 * shape.value_heads, random, 1.5F);
    if (row % 50 == 7) ab.set(row, random.below(shape.value_heads), 100);  // exp(a) overflows
  }
  const int state_rows = shape.value_heads * kDeltaHeadDim;
  for (int i = 0; span.context_len > 0 && i < state_rows; ++i) {
    state.set_normal(span.state_index * state_rows + i, kDeltaHeadDim, random, 0.1F);
  }
}

// Heads and slots take turns at every count. All that must not be read is poison.
std::vector<DeferredUpdates> random_deferred(const StagedBatch& batch, int heads, Random& random) {
  std::vector<DeferredUpdates> all(size_t{1} * batch.slots * heads);
  std::memset(all.data(), kPoison, std::span(all).size_bytes());
  for (const SequenceSpan& span : batch.spans) {
    for (int head = 0; head < heads; ++head) {
      DeferredUpdates& deferred = all[span.state_index * heads + head];
      deferred.count = kMaxDeferred;
      if (span.context_len == 0) continue;
      deferred.count = (kMaxDeferred + span.state_index + 2 * head) % (kMaxDeferred + 1);
      for (int t = 0; t < deferred.count; ++t) {
        deferred.decays[t] = random.uniform(0.5F, 1);
        for (float& key : deferred.keys[t]) key = 0.2F * random.normal();
        for (float& delta : deferred.deltas[t]) delta = 0.2F * random.normal();
      }
    }
  }
  return all;
}

// A kernel may leave any of these slots' updates deferred, so `state` is judged with them applied.
// `deferred` must be checked first.
void judge_together(Buffer& deferred, Buffer& state, int heads, const std::set<int>& slots) {
  const size_t count = deferred.bytes().size() / sizeof(DeferredUpdates);
  const auto left = std::make_shared<std::vector<DeferredUpdates>>(count);
  deferred.set_judge([=, &deferred](std::span<uint8_t> after, Findings& findings) {
    std::memcpy(left->data(), after.data(), after.size());
    for (size_t i = 0; i < count; ++i) {
      DeferredUpdates& one = (*left)[i];
      if (slots.contains(static_cast<int>(i) / heads)) {
        if (one.count >= 0 && one.count <= kMaxDeferred) continue;
        findings.add(format_text("deferred: head {} has a count of {}", i, one.count));
      } else if (!std::ranges::equal(after.subspan(i * sizeof one, sizeof one),
                                     deferred.bytes().subspan(i * sizeof one, sizeof one))) {
        findings.add(format_text("deferred: head {} was written, and must not be", i));
      }
      one.count = 0;
    }
  });
  state.set_normalizer([=](std::span<uint8_t> after) {
    for (size_t i = 0; i < count; ++i) {
      (*left)[i].apply_to(reinterpret_cast<float*>(after.data()) +
                          i * kDeltaHeadDim * kDeltaHeadDim);
    }
  });
}

// The next step reads the last three positions. The other row of conv_state may hold anything.
// Slot `source` has the inputs of the context.
void expect_ring(const SequenceSpan& span, int channels, const Buffer& qkvz, Buffer& ring,
                 int source) {
  const int end = span.context_len + span.query_len;
  for (int age = 1; age <= kConvWidth; ++age) {
    const int position = end - age;
    const size_t row = span.state_index * kConvWidth + (position + kConvWidth) % kConvWidth;
    for (int c = 0; c < channels; ++c) {
      if (age == kConvWidth || position < 0) {
        ring.allow_anything(row, c);
      } else if (position >= span.context_len) {
        ring.expect_exactly(row, c, qkvz.get(span.first_token + position - span.context_len, c));
      } else {
        ring.expect_exactly(row, c, ring.get(source * kConvWidth + position % kConvWidth, c));
      }
    }
  }
}

// The buffers of one layer, with the inputs and the state of each sequence filled in.
struct StagedLayer {
  StagedLayer(const DeltaSpec& spec, Trial& trial, Random& random)
      : shape(spec.shape),
        outputs(shape.value_heads * kDeltaHeadDim),
        batch(spec.batch, trial, random),
        qkvz(trial.add_matrix("qkvz", Type::bf16, batch.end_token() + 1, shape.width(), 8)),
        ab(trial.add_matrix("ab", Type::f32, batch.end_token() + 1, 2 * shape.value_heads, 1)),
        conv(trial.add_normal("conv_weight", shape.conv_slot_elements(), random, 0.5F, 0)),
        rate(trial.add_array("decay_rate", decay_rates(shape.value_heads, random))),
        bias(trial.add_normal("dt_bias", shape.value_heads, random, 0.5F, 0)),
        weight(trial.add_normal("norm_weight", kDeltaHeadDim, random, 0.3F, 1)),
        ring(trial.add_matrix("conv_state", Type::bf16, batch.slots * kConvWidth, shape.channels(),
                              0)),
        deferred(trial.add_array("deferred", random_deferred(batch, shape.value_heads, random))),
        state(trial.add_matrix("state", Type::f32, batch.slots * outputs, kDeltaHeadDim, 0)),
        out(trial.add_matrix("out", Type::bf16, batch.end_token() + 1, outputs, 8)) {
    for (const SequenceSpan& span : batch.spans)
      set_sequence(spec, span, qkvz, ab, ring, state, random);
  }

  GatedDeltaArgs operator()(const Addresses& at) const {
    return {shape,     batch.at(at), at(qkvz), qkvz.stride(), at(ab), ab.stride(),
            at(conv),  at(rate),     at(bias), at(weight),    1e-5F,  at(ring),
            at(state), at(deferred), at(out),  out.stride()};
  }

  void expect_outputs(int first_row, std::span<const reference::Sum> expected,
                      const Precision& precision) const {
    const double per_spread = kDeltaDeviations * precision.operand;
    for (size_t i = 0; i < expected.size(); ++i) {
      const size_t row = first_row + i / outputs;
      const auto [value, spread] = expected[i];
      // The norm's result and silu(z) may each be rounded, and the sigmoid in silu is approximate.
      const double sigmoid = reference::sigmoid(qkvz.get(row, shape.channels() + i % outputs));
      const double relative_error = 2 * precision.operand + precision.sigmoid / sigmoid;
      out.expect(row, i % outputs, value, per_spread * spread + relative_error * std::abs(value));
    }
  }

  void expect_state(int slot, const reference::Sum* element, double per_spread) const {
    for (int i = 0; i < outputs; ++i) {
      for (int j = 0; j < kDeltaHeadDim; ++j, ++element) {
        state.expect(slot * outputs + i, j, element->value, per_spread * element->spread);
      }
    }
  }

  void allow_any_state(int slot) const {
    for (int i = 0; i < outputs * kDeltaHeadDim; ++i) {
      state.allow_anything(slot * outputs + i / kDeltaHeadDim, i % kDeltaHeadDim);
    }
  }

  DeltaShape shape;
  int outputs;
  StagedBatch batch;
  Buffer &qkvz, &ab, &conv, &rate, &bias, &weight, &ring, &deferred, &state, &out;
};

// Its slot must end as the last sequence's would, if that stopped there.
void add_snapshot(const StagedLayer& layer, DeltaSnapshot snapshot, Trial& trial,
                  const Precision& precision) {
  SequenceSpan span = layer.batch.spans.back();
  span.query_len = snapshot.tokens;
  auto args = trial.on_host<GatedDeltaArgs>();
  args.batch = {&span, nullptr, 1, span.first_token, span.query_len, span.query_len};
  layer.expect_state(snapshot.state_index, reference::gated_delta(args).state.data(),
                     kDeltaDeviations * precision.operand);
  const int source = std::exchange(span.state_index, snapshot.state_index);
  expect_ring(span, layer.shape.channels(), layer.qkvz, layer.ring, source);
  trial.args = [layer, snapshot](const Addresses& at) {
    GatedDeltaArgs with_snapshot = layer(at);
    with_snapshot.snapshot = snapshot;
    return with_snapshot;
  };
}

void prepare_delta(const DeltaSpec& spec, Trial& trial, Random& random,
                   const Precision& precision) {
  const StagedLayer layer(spec, trial, random);
  trial.args = layer;
  const reference::DeltaResult expected = reference::gated_delta(trial.on_host<GatedDeltaArgs>());
  layer.expect_outputs(spec.batch.first_token, expected.out, precision);
  const reference::Sum* state = expected.state.data();
  std::set<int> slots;
  for (const SequenceSpan& span : layer.batch.spans) {
    slots.insert(span.state_index);
    expect_ring(span, spec.shape.channels(), layer.qkvz, layer.ring, span.state_index);
    layer.expect_state(span.state_index, state, kDeltaDeviations * precision.operand);
    state += spec.shape.state_slot_elements();
  }
  if (precision.saves_snapshots && spec.snapshot_tokens > 0) {
    int spare = 0;
    while (slots.contains(spare)) ++spare;
    slots.insert(spare);
    add_snapshot(layer, {spec.snapshot_tokens, spare}, trial, precision);
  }
  judge_together(layer.deferred, layer.state, spec.shape.value_heads, slots);
}

// Tokens to verify, and how many tokens of each sequence's context are only in the replay buffer.
struct VerifySpec {
  DeltaSpec layer;
  std::vector<int> accepted;
};

// Takes the accepted tokens out of conv_state, and makes up what they did to the state.
void log_accepted(const StagedLayer& layer, const VerifiedSpan& span, Buffer& inputs,
                  Buffer& updates, Random& random) {
  const DeltaReplayRow columns{layer.shape};
  for (int t = 0; t < span.accepted; ++t) {
    updates.set_normal(span.accepted_row + t, columns.decay(0), random, 0.2F);
    for (int head = 0; head < layer.shape.value_heads; ++head) {
      updates.set(span.accepted_row + t, columns.decay(head), random.uniform(0.5F, 1));
    }
    inputs.set_normal(span.accepted_row + t, layer.shape.channels(), random);
  }
  for (int age = 1; age <= kConvWidth && span.accepted > 0; ++age) {
    const int row =
        span.state_index * kConvWidth + (span.context_len - age + kConvWidth) % kConvWidth;
    for (int c = 0; c < layer.shape.channels(); ++c) {
      if (age == kConvWidth || age > span.context_len) {
        layer.ring.allow_anything(row, c);
      } else if (age <= span.accepted) {
        inputs.set(span.accepted_row + span.accepted - age, c, layer.ring.get(row, c));
        layer.ring.expect_exactly(row, c, layer.ring.get(row, c));
        layer.ring.set(row, c, NAN);
      }
    }
  }
  for (int i = 0; span.context_len == span.accepted && i < layer.outputs * kDeltaHeadDim; ++i) {
    layer.state.set(span.state_index * layer.outputs + i / kDeltaHeadDim, i % kDeltaHeadDim, NAN);
  }
}

void prepare_verify(const VerifySpec& spec, Trial& trial, Random& random,
                    const Precision& precision) {
  const StagedLayer layer(spec.layer, trial, random);
  const DeltaShape& shape = layer.shape;
  const int width = DeltaReplayRow{shape}.width();
  const int count = static_cast<int>(spec.accepted.size());
  constexpr int kEach = kMaxDrafts + 1;
  Buffer& inputs = trial.add_matrix("inputs", Type::bf16, 2 * count * kEach, shape.channels(), 0);
  Buffer& updates = trial.add_matrix("updates", Type::f32, 2 * count * kEach, width, 0);
  const std::vector<int32_t> places = random.permutation(2 * count);
  Buffer whole_ring = layer.ring;
  std::vector<VerifiedSpan> spans;
  for (int s = 0; s < count; ++s) {
    const SequenceSpan& span = layer.batch.spans[s];
    spans.push_back({span.first_token, span.query_len, span.context_len, span.state_index,
                     places[2 * s] * kEach, places[2 * s + 1] * kEach, spec.accepted[s]});
    log_accepted(layer, spans.back(), inputs, updates, random);
  }
  Buffer& sequences = trial.add_array("verified", spans);
  trial.args = [&, layer, count](const Addresses& at) {
    return GatedDeltaVerifyArgs{layer(at), at(sequences), count, at(inputs), at(updates)};
  };

  const auto args = trial.on_host<GatedDeltaVerifyArgs>();
  std::vector<float> whole_state(size_t{1} * layer.batch.slots * shape.state_slot_elements());
  std::set<int> slots;
  for (const VerifiedSpan& span : spans) {
    const std::vector<reference::Sum> state = reference::committed_state(args, span);
    if (span.query_len + span.accepted > 0) {
      slots.insert(span.state_index);
      layer.expect_state(span.state_index, state.data(), 0x1p-20);
      if (span.context_len == 0) layer.allow_any_state(span.state_index);
    }
    std::ranges::transform(state, &whole_state[span.state_index * state.size()],
                           [](const reference::Sum& sum) { return static_cast<float>(sum.value); });
  }
  judge_together(layer.deferred, layer.state, shape.value_heads, slots);
  std::vector<DeferredUpdates> none(size_t{1} * layer.batch.slots * shape.value_heads);
  GatedDeltaArgs plain = args.layer;
  plain.deferred = none.data();
  plain.state = whole_state.data();
  plain.conv_state = reinterpret_cast<Bf16*>(whole_ring.bytes().data());
  const reference::DeltaResult expected = reference::gated_delta(plain);
  layer.expect_outputs(plain.batch.first_token, expected.out, precision);
  const reference::Sum* update = expected.updates.data();
  for (const VerifiedSpan& span : spans) {
    for (int t = 0; t < span.query_len; ++t, update += width) {
      for (int c = 0; c < shape.channels(); ++c) {
        inputs.expect_exactly(span.replay_row + t, c, layer.qkvz.get(span.first_token + t, c));
      }
      // The replay buffer becomes the state, so no kernel may round it as it may an operand.
      for (int i = 0; i < DeltaReplayRow{shape}.decay(shape.value_heads); ++i) {
        updates.expect(span.replay_row + t, i, update[i].value, 0x1p-14 * update[i].spread);
      }
    }
  }
}

Case make_verify(const VerifySpec& spec, bool quick) {
  const DeltaShape& shape = spec.layer.shape;
  return {format_text("h{}x{}{}-{}", shape.key_heads, shape.value_heads / shape.key_heads,
                      shape.sigmoid_gate ? "-sigmoid" : "", spec.layer.batch.name),
          GatedDeltaVerifyProblem{shape}, 1, quick, std::bind_front(prepare_verify, spec)};
}

Case make_delta(const DeltaSpec& spec, bool quick) {
  return {format_text("h{}x{}{}-{}{}", spec.shape.key_heads,
                      spec.shape.value_heads / spec.shape.key_heads,
                      spec.shape.sigmoid_gate ? "-sigmoid" : "", spec.batch.name,
                      spec.parallel_keys ? "-parallel" : ""),
          GatedDeltaProblem{spec.shape}, spec.batch.longest(), quick,
          std::bind_front(prepare_delta, spec)};
}

}  // namespace

template <>
Case self_check_case(const GatedDeltaProblem& problem, int num_tokens) {
  return make_delta({problem.shape,
                     {format_text("r{}", num_tokens), {{1, 0}, {num_tokens, 5}}, 1},
                     false,
                     num_tokens - 1},
                    true);
}

template <>
Case self_check_case(const GatedDeltaVerifyProblem& problem, int num_tokens) {
  const BatchSpec batch{
      format_text("r{}", num_tokens), {{std::min(num_tokens, kMaxDrafts + 1), 9}, {0, 5}}, 1};
  return make_verify({{problem.shape, batch}, {2, 4}}, true);
}

template <>
void add_cases<GatedDeltaVerifyProblem>(std::vector<Case>& cases) {
  const BatchSpec ragged{"ragged", {{8, 0}, {1, 1}, {3, 2}, {0, 7}, {4, 70}, {0, 0}, {2, 9}}, 2};
  for (const DeltaShape shape : {DeltaShape{3, 3}, DeltaShape{2, 4}, DeltaShape{1, 3}}) {
    cases.push_back(make_verify({{shape, ragged}, {0, 1, 1, 3, 8, 0, 0}}, shape.key_heads == 1));
    cases.push_back(make_verify({{shape, {"parallel", {{8, 30}}}, true}, {2}}, true));
    cases.push_back(
        make_verify({{shape, {"long", {{16, 30}, {9, 16}}}}, {9, 16}}, shape.key_heads == 1));
  }
  cases.push_back(make_verify({{{1, 2, true}, {"short", {{3, 30}}}}, {2}}, true));
  cases.push_back(make_verify({{{16, 48}, {"three-drafts", {{4, 50}, {4, 51}}}}, {4, 1}}, false));
}

template <>
void add_cases<GatedDeltaProblem>(std::vector<Case>& cases) {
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
  for (const BatchSpec& batch : {lone, small})
    cases.push_back(make_delta({{1, 2, true}, batch}, true));
  // Tokens, their context and the snapshot's: near each end, and around a tile of 32.
  for (const auto& [tokens, context, saved] : {std::array{2, 0, 1},
                                               {3, 7, 1},
                                               {9, 6, 2},
                                               {9, 1, 5},
                                               {34, 5, 31},
                                               {34, 0, 32},
                                               {34, 2, 33}}) {
    const BatchSpec batch{
        format_text("snapshot-{}-of-{}", saved, tokens), {{3, 4}, {tokens, context}}, 1};
    cases.push_back(make_delta({{1, 2}, batch, false, saved}, true));
  }
  // The 64th chunk of this batch ends a segment.
  for (const int saved : {63, 64, 65}) {
    BatchSpec batch{format_text("crowded-snapshot-{}", saved), {63, {2, 1}}};
    batch.sequences.push_back({64 * 64, 3});
    cases.push_back(make_delta({{1, 1}, batch, false, saved}, false));
  }
  cases.push_back(make_delta({{1, 1}, {"snapshot-141-of-150", {{150, 9}}}, false, 141}, true));
  cases.push_back(make_delta({{16, 48}, {"snapshot-59-of-64", {{64, 70}}}, false, 59}, false));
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
