// The cases of ngram_embed and dilated_conv. The references take whole sequences, and a kernel gets
// their last tokens, with the ones before those in its history.
#include <cmath>
#include <memory>

#include "kernels/selftest/cases.h"
#include "kernels/selftest/histories.h"

namespace nybble::conformance {
namespace {

// In two shards of unequal size. `values` gets what its rows stand for.
std::shared_ptr<HostTable> random_table(Element element, int rows, int width, Random& random,
                                        std::vector<float>& values) {
  const auto bytes =
      std::make_shared<std::vector<uint8_t>>(1);  // A file's tensor may be unaligned.
  const float scale = element == Element::e4m3 ? 0.37F : 1;
  for (int i = 0; i < rows * width; ++i) {
    const float value = random.normal();
    if (element == Element::e4m3) {
      values.push_back(scale * e4m3_to_float(bytes->emplace_back(to_e4m3(value))));
      continue;
    }
    const Bf16 rounded = to_bf16(value);
    bytes->insert(bytes->end(),
                  {static_cast<uint8_t>(rounded.bits), static_cast<uint8_t>(rounded.bits >> 8)});
    values.push_back(to_float(rounded));
  }
  const auto table = std::make_shared<HostTable>(
      HostTable{.width = width, .element = element, .scale = scale, .owner = bytes});
  table->shards = {{rows / 3, &(*bytes)[1]}, {rows, &(*bytes)[1 + rows / 3 * table->row_bytes()]}};
  return table;
}

void prepare_ngram_embed(const NgramShape& shape, Element element, const BatchSpec& spec,
                         Trial& trial, Random& random, const Precision& /*precision*/) {
  constexpr int kVocab = 248320;
  constexpr Token kEnd = 248044;
  const StagedBatch batch(spec, trial, random);
  std::vector<int32_t> size_list;
  std::vector<int32_t> offset_list;
  int rows = 0;
  for (int head = 0; head < shape.heads(); ++head) {
    offset_list.push_back(rows);
    rows += size_list.emplace_back(23 + 2 * random.below(20));
  }
  std::vector<float> values;
  NgramEmbedArgs hash{
      .shape = shape, .sizes = size_list.data(), .offsets = offset_list.data(), .end_token = kEnd};
  for (uint64_t& multiplier : hash.multipliers) multiplier = random.bits() / 2 / kVocab;
  const auto table = random_table(element, rows, shape.head_dim, random, values);

  Buffer& out = trial.add_matrix("out", Type::bf16, batch.end_token() + 1, shape.width(), 8);
  std::vector<Token> token_list(batch.end_token() + 1, -1);
  std::vector<Token> before(size_t{1} * batch.slots * kHistoryRows, -1);
  std::vector<std::pair<int, Token>> remembered;
  for (const SequenceSpan& span : batch.spans) {
    std::vector<Token> sequence(span.context_len + span.query_len);
    for (Token& token : sequence) token = random.below(6) == 0 ? kEnd : random.below(kVocab);
    for (int at = std::max(0, span.context_len + 1 - shape.longest); at < span.context_len; ++at)
      before[history_row(span, at)] = sequence[at];
    const std::vector<int64_t> chosen = reference::ngram_rows(hash, sequence);
    for (int at = span.context_len; at < std::ssize(sequence); ++at) {
      const int row = span.first_token + at - span.context_len;
      token_list[row] = sequence[at];
      if (at >= first_remembered(span, spec, shape.longest - 1))
        remembered.emplace_back(history_row(span, at), sequence[at]);
      for (int i = 0; i < shape.width(); ++i) {
        const int64_t table_row = chosen[at * shape.heads() + i / shape.head_dim];
        out.expect(row, i, values[table_row * shape.head_dim + i % shape.head_dim], 0);
      }
    }
  }
  Buffer& tokens = trial.add_array("tokens", token_list);
  Buffer& history = trial.add_array("history", before);
  Buffer& sizes = trial.add_array("sizes", size_list);
  Buffer& offsets = trial.add_array("offsets", offset_list);
  for (const auto& [row, token] : remembered) {
    for (size_t byte = 0; byte < sizeof token; ++byte)
      history.expect_exactly(row, byte, static_cast<float>(token >> 8 * byte & 0xFF));
  }
  trial.mailbox_bytes = shape.mailbox_bytes(batch.end_token() - spec.first_token);
  trial.args = [&, hash, batch, table](const Addresses& at) {
    NgramEmbedArgs args = hash;
    args.batch = batch.at(at);
    args.tokens = at(tokens);
    args.history = at(history);
    args.table = table.get();
    args.sizes = at(sizes);
    args.offsets = at(offsets);
    args.mailbox = at.mailbox;
    args.out = at(out);
    args.stride = out.stride();
    return args;
  };
}

void prepare_dilated_conv(const DilatedConvShape& shape, const BatchSpec& spec, Trial& trial,
                          Random& random, const Precision& /*precision*/) {
  const StagedBatch batch(spec, trial, random);
  const int channels = shape.channels;
  Buffer& x = trial.add_matrix("x", Type::bf16, batch.end_token() + 1, channels, 8);
  Buffer& out = trial.add_matrix("out", Type::f32, batch.end_token() + 1, channels, 8);
  Buffer& history =
      trial.add_matrix("history", Type::bf16, batch.slots * kHistoryRows, channels, 0);
  std::vector<float> taps(size_t{1} * channels * DilatedConvShape::kTaps);
  for (float& tap : taps) tap = random.normal();
  Buffer& weight = trial.add_array("weight", taps);
  for (const SequenceSpan& span : batch.spans) {
    const int first = std::max(0, span.context_len - shape.reach());
    std::vector<float> rows(size_t{1} * (span.context_len + span.query_len - first) * channels);
    for (float& value : rows) value = to_float(to_bf16(random.normal()));
    const std::vector<reference::Sum> added = reference::dilated_conv(shape, taps.data(), rows);
    for (int i = 0; i < std::ssize(rows); ++i) {
      const int at = first + i / channels;
      const int channel = i % channels;
      if (at < span.context_len) {
        history.set(history_row(span, at), channel, rows[i]);
        continue;
      }
      const int row = span.first_token + at - span.context_len;
      const float old = random.normal();
      x.set(row, channel, rows[i]);
      out.set(row, channel, old);
      out.expect(row, channel, old + added[i].value, 0x1p-18 * (std::abs(old) + added[i].spread));
      if (at >= first_remembered(span, spec, shape.reach()))
        history.expect_exactly(history_row(span, at), channel, rows[i]);
    }
  }
  trial.args = [&, shape, batch](const Addresses& at) {
    return DilatedConvArgs{shape,       batch.at(at), at(x),     at(weight),
                           at(history), at(out),      x.stride()};
  };
}

Case make_ngram_embed(const NgramShape& shape, Element element, const BatchSpec& batch) {
  return {format_text("{}{}-{}", shape.key(), element == Element::e4m3 ? "-fp8" : "", batch.name),
          NgramEmbedProblem{shape}, batch.longest(), true,
          std::bind_front(prepare_ngram_embed, shape, element, batch)};
}

Case make_dilated_conv(const DilatedConvShape& shape, const BatchSpec& batch) {
  return {format_text("c{}-d{}-{}", shape.channels, shape.dilation, batch.name),
          DilatedConvProblem{shape}, batch.longest(), true,
          std::bind_front(prepare_dilated_conv, shape, batch)};
}

}  // namespace

template <>
Case self_check_case(const NgramEmbedProblem& problem, int num_tokens) {
  return make_ngram_embed(problem.shape, Element::bf16, history_check(num_tokens));
}

template <>
void add_cases<NgramEmbedProblem>(std::vector<Case>& cases) {
  for (const BatchSpec& batch : history_batches()) {
    cases.push_back(make_ngram_embed({3, 8, 160}, Element::bf16, batch));
    cases.push_back(make_ngram_embed({kMaxNgram, 1, 6}, Element::e4m3, batch));
  }
}

template <>
Case self_check_case(const DilatedConvProblem& problem, int num_tokens) {
  return make_dilated_conv(problem.shape, history_check(num_tokens));
}

template <>
void add_cases<DilatedConvProblem>(std::vector<Case>& cases) {
  for (const BatchSpec& batch : history_batches()) {
    cases.push_back(make_dilated_conv({1032, 3}, batch));
    cases.push_back(make_dilated_conv({16, kMaxNgram}, batch));
  }
}

}  // namespace nybble::conformance
