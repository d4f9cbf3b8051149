// A hashed embedding of n-grams, which the residual streams take through a gate and a convolution.
#include <algorithm>
#include <limits>
#include <memory>

#include "base/error.h"
#include "graph/binding.h"
#include "models/layers/streams.h"

namespace nybble {
namespace {

// The checkpoint has the hash's numbers, so that they need not be derived from a seed.
struct NgramHash {
  std::vector<int64_t> multipliers;
  std::vector<int64_t> sizes;
  std::vector<int64_t> offsets;

  NgramHash(Checkpoint& checkpoint, const Module& module, const NgramSpec& spec, int64_t rows) {
    const int64_t largest = std::numeric_limits<int64_t>::max() / spec.vocab;
    for (int i = 0; i < spec.shape.longest; ++i)
      multipliers.push_back(static_cast<int64_t>(mix_bits(1, i) % largest));
    for (int64_t head = 0; head < spec.shape.heads(); ++head) {
      sizes.push_back(spec.dummy_rows);
      offsets.push_back(head * spec.dummy_rows);
    }
    const std::string name = module.full();
    multipliers = checkpoint.read_integers(name + ".layer_multipliers", multipliers);
    sizes = checkpoint.read_integers(name + ".ngram_heads_vocab_sizes", sizes);
    offsets = checkpoint.read_integers(name + ".ngram_heads_offsets", offsets);
    for (const int64_t multiplier : multipliers) {
      if (multiplier >= 0 && multiplier <= largest) continue;
      fail(
          "tensor {}.layer_multipliers has {}, but each must be from 0 to {}; download the "
          "checkpoint again",
          name, multiplier, largest);
    }
    for (size_t head = 0; head < sizes.size(); ++head) {
      if (sizes[head] > 0 && offsets[head] >= 0 && sizes[head] <= rows - offsets[head]) continue;
      fail("{} gives head {} the {} rows from {} on, but its table has {}; a shard may be missing",
           name, head, sizes[head], offsets[head], rows);
    }
  }
};

VectorId add_row_numbers(Graph& g, const std::vector<int64_t>& numbers) {
  return g.add_indices({numbers.begin(), numbers.end()});
}

Value embed_ngrams(Graph& g, const Module& module, const NgramSpec& spec) {
  const NgramShape shape = spec.shape;
  const std::string table_name = (module / "ngram_embedding").full();
  const auto table = std::make_shared<const HostTable>(g.checkpoint().map_table(
      {table_name, shape.head_dim, int64_t{spec.dummy_rows} * shape.heads()}));
  if (constexpr int kMost = std::numeric_limits<int32_t>::max(); table->rows() > kMost)
    fail("{} has {} rows, and more than {} are not supported", table_name, table->rows(), kMost);
  const NgramHash hash(g.checkpoint(), module, spec, table->rows());
  const VectorId sizes = add_row_numbers(g, hash.sizes);
  const VectorId offsets = add_row_numbers(g, hash.offsets);
  const CacheId history = add_history(g, sizeof(Token));
  g.need_mailbox([shape](int num_tokens) { return shape.mailbox_bytes(num_tokens); });
  const Value out = g.add_value(Scalar::bf16, shape.width());
  g.record({.name = module.name,
            .module = module.full(),
            .problem = NgramEmbedProblem{shape},
            .writes = {out},
            .bind =
                [=](const Binding& at) {
                  NgramEmbedArgs args{.shape = shape,
                                      .batch = at.batch(),
                                      .tokens = at.step.tokens,
                                      .history = at.state<Token>(history, 0),
                                      .table = table.get(),
                                      .sizes = at.indices(sizes),
                                      .offsets = at.indices(offsets),
                                      .end_token = spec.end_token,
                                      .mailbox = at.mailbox(),
                                      .out = at.value<Bf16>(out),
                                      .stride = out.stride()};
                  std::ranges::copy(hash.multipliers, args.multipliers);
                  return args;
                },
            .domain = Domain::batches,
            .state = history,
            .rewinds = true});
  return out;
}

// Returns the norm of what the streams took.
Value gate_into(Graph& g, const Module& module, Value streams, Value offer, const StreamsSpec& of) {
  const VectorId key_norm = norm_weight(g, module / "norm_key", streams.width, of.norm);
  const VectorId stream_norm = norm_weight(g, module / "norm_query", streams.width, of.norm);
  const VectorId taken_norm = norm_weight(g, module / "norm_conv", streams.width, of.norm);
  const Value normed = g.add_value(Scalar::bf16, streams.width);
  g.record({.name = (module / "gate").name,
            .module = module.full(),
            .problem = GateStreamsProblem{of.shape},
            .reads = {offer, streams},
            .writes = {streams, normed},
            .bind = [=](const Binding& at) {
              return GateStreamsArgs{.shape = of.shape,
                                     .num_tokens = at.step.num_tokens,
                                     .offer = at.value<Bf16>(offer),
                                     .offer_stride = offer.stride(),
                                     .key_norm = at.vector(key_norm),
                                     .stream_norm = at.vector(stream_norm),
                                     .taken_norm = at.vector(taken_norm),
                                     .epsilon = of.norm.epsilon,
                                     .streams = at.value<float>(streams),
                                     .normed = at.value<Bf16>(normed),
                                     .stride = streams.stride()};
            }});
  return normed;
}

void convolve_into(Graph& g, const Module& module, Value streams, Value x, int dilation) {
  const DilatedConvShape shape{x.width, dilation};
  const VectorId weight = g.add_vector({module.full() + ".weight",
                                        {x.width, 1, DilatedConvShape::kTaps},
                                        [](float draw) { return draw - 0.5F; }});
  const CacheId history = add_history(g, x.width * sizeof(Bf16));
  g.record({.name = module.name,
            .module = module.full(),
            .problem = DilatedConvProblem{shape},
            .reads = {x, streams},
            .writes = {streams},
            .bind =
                [=](const Binding& at) {
                  return DilatedConvArgs{.shape = shape,
                                         .batch = at.batch(),
                                         .x = at.value<Bf16>(x),
                                         .weight = at.vector(weight),
                                         .history = at.state<Bf16>(history, 0),
                                         .out = at.value<float>(streams),
                                         .stride = x.stride()};
                },
            .domain = Domain::batches,
            .state = history,
            .rewinds = true});
}

}  // namespace

void add_ngram_embedding(Graph& g, const Module& module, Value streams, const StreamsSpec& of,
                         const NgramSpec& spec) {
  const Value offer = linear(g, module, embed_ngrams(g, module / "ple_embedding", spec),
                             {{{"key_proj", streams.width}, {"value_proj", of.shape.width}}});
  convolve_into(g, module / "conv1d", streams, gate_into(g, module, streams, offer, of),
                spec.shape.longest);
  g.end_block();
}

}  // namespace nybble
