// Qwen4 with experts, and Qwen3.8-Flash-Next: Qwen3.5's layers on several residual streams, with
// sparse attention and an n-gram embedding. The streams' mixers take the place of every layer norm.
#include <algorithm>
#include <set>

#include "base/error.h"
#include "models/drafters/mtp.h"
#include "models/layers/sparse_attention.h"
#include "models/layers/streams.h"
#include "models/qwen3_5.h"
#include "models/vision/qwen_vit.h"

namespace nybble {
namespace {

struct Specs {
  EmbeddingSpec embedding;
  StreamsSpec streams;
  SparseAttentionSpec self_attn;
  GatedDeltaSpec linear_attn;
  FeedForwardSpec mlp;
};

StreamsSpec read_streams(const Config& config, int hidden, const NormSpec& norm) {
  if (hidden % kStrideMultiple != 0 || hidden > kMaxStreamWidth) {
    config["hidden_size"].refuse(
        format_text("but must be a multiple of {} up to {}", kStrideMultiple, kMaxStreamWidth));
  }
  return {{config["hc_count"].integer_or(4, 2, kMaxStreams), hidden},
          config["hc_lowrank"].integer_or(320, 1, kMaxWidth),
          norm};
}

// The defaults are qwen4_moe's. A qwen4_exp config has all these keys.
SparseAttentionSpec read_sparse_attention(const Config& config, const NormSpec& norm) {
  if (!config.rope("partial_rotary_factor").present())
    fail(
        "config.json lacks partial_rotary_factor, which this architecture needs; it is 0.25 as a "
        "rule");
  const AttentionSpec attention = read_gated_attention(config, norm);
  config.expect("indexer_kv_heads", 1);
  config.expect("indexer_compress_ratio", kIndexGroup);
  const int tokens = config["indexer_budget"].integer_or(2048, kIndexGroup, kMaxWidth);
  if (tokens % kIndexGroup != 0)
    config["indexer_budget"].refuse(format_text("but must be a multiple of {}", kIndexGroup));
  const IndexShape index{.heads = config["indexer_n_heads"].integer_or(4, 1, kMaxIndexHeads),
                         .head_dim = config["indexer_head_dim"].integer_or(256, 1, kMaxIndexDim),
                         .rotary_dim = 2 * static_cast<int>(attention.rope.frequencies.size()),
                         .budget = tokens / kIndexGroup};
  if (index.head_dim % kStrideMultiple != 0 || index.head_dim < index.rotary_dim) {
    config["indexer_head_dim"].refuse(
        format_text("but must be a multiple of {}, and hold the {} elements that rotate",
                    kStrideMultiple, index.rotary_dim));
  }
  return {attention, index};
}

Specs read_specs(const Config& config) {
  EmbeddingSpec embedding = read_embedding(config);
  embedding.feeds_routers = true;
  const NormSpec norm{read_norm(config).epsilon, /*one_plus=*/true};
  GatedDeltaSpec linear_attn = read_gated_delta(config, norm.epsilon);
  const std::string gate = config["output_gate_type"].text_or("silu");
  if (gate != "sigmoid" && gate != "silu")
    config["output_gate_type"].refuse("but must be sigmoid or silu");
  linear_attn.sigmoid_gate = gate == "sigmoid";
  // transformers gives every layer experts, whatever else the config says.
  const auto mlps = read_experts(config, /*has_shared_expert=*/true);
  return {embedding, read_streams(config, embedding.hidden, norm),
          read_sparse_attention(config, norm), linear_attn,
          *std::ranges::max_element(mlps, {}, &FeedForwardSpec::index)};
}

// The history is cut at the end of a text, which is not the token that ends a chat's turn.
NgramSpec read_ngrams(const Config& config, const EmbeddingSpec& embedding) {
  config.expect("ple_conv_kernel_size", DilatedConvShape::kTaps);
  NgramShape shape{.longest = config["ngram_size"].integer_or(3, 2, kMaxNgram),
                   .heads_each = config["heads_per_ngram"].integer_or(8, 1, kMaxHeads)};
  const int width = config["ple_embed_dim"].integer_or(embedding.hidden, 1, kMaxWidth);
  if (width % shape.heads() != 0 || width % kStrideMultiple != 0) {
    fail("config.json: ple_embed_dim is {}, but must be a multiple of {} and of its {} heads",
         width, kStrideMultiple, shape.heads());
  }
  shape.head_dim = width / shape.heads();
  const Json ends = config["eos_token_id"];
  const Json end = ends.is_array() && !ends.items().empty() ? ends.items().front() : ends;
  return {shape, embedding.vocab, static_cast<Token>(end.integer(0, embedding.vocab - 1)),
          config["ngram_vocab_size_base"].integer_or(20'000'000, 1, 1 << 30)};
}

// The config counts them from 1.
std::set<int64_t> read_ngram_layers(const Config& config) {
  // The tensors say how the table is hashed and stored.
  config.ignore({"seed", "make_ngram_vocab_size_divisible_by", "split_ngram_parts",
                 "ple_conv_kernel_size", "ngram_size", "heads_per_ngram", "ple_embed_dim",
                 "ngram_vocab_size_base"});
  std::set<int64_t> layers;
  for (const Json& number : config["ple_layer_ids"].items())
    layers.insert(number.integer(1, config.layer_count()) - 1);
  return layers;
}

void add_experts(Graph& g, const Module& layer, Streams& streams, const Specs& specs) {
  streams.add(
      feed_forward(g, layer / "mlp", streams.read(layer / "mlp_hyper_connection"), specs.mlp));
}

// It reads the model's streams before their last mixer, and its own take their place.
void record_mtp(Graph& g, const Module& module, Value hidden, const Specs& specs, int draft_vocab) {
  const Module hidden_norm = module / "pre_fc_norm_hidden";
  g.begin(Stage::draft_first_input);
  Value normed = stream_norms(g, hidden_norm, hidden, specs.streams, /*gathers=*/false);
  g.begin(Stage::draft_next_input);
  normed =
      g.overwrite(normed, stream_norms(g, hidden_norm, hidden, specs.streams, /*gathers=*/true));

  g.begin(Stage::draft_cache);
  const Module model = text_model(g);
  const Value own =
      g.overwrite(hidden, linear_of_each(g, module / "fc_hidden", normed, specs.streams.shape));
  const Value token = rms_norm(g, module / "pre_fc_norm_embedding",
                               embed(g, model, specs.embedding), specs.streams.norm);
  Streams streams(g, specs.streams,
                  linear(g, module, token, {{{"fc_embedding", token.width}}, OutputType::f32}),
                  own);
  const Module layer = module / "layers.0";
  const IndexedQkv qkv = cache_and_index(
      g, layer / "self_attn", streams.read(layer / "attn_hyper_connection"), specs.self_attn);

  g.begin(Stage::draft_layer);
  streams.add(attend_sparsely(g, layer / "self_attn", qkv));
  add_experts(g, layer, streams, specs);
  const Value last = streams.settle(module);
  draft_heads(g, module, head_matrix(g, model, specs.embedding), draft_vocab, [&] {
    return mix_for_head(g, module / "hyper_connection_mixer", last, specs.streams);
  });
}

}  // namespace

Model record_qwen4(const Config& config, Graph& g) {
  const Specs specs = read_specs(config);
  const std::set<int64_t> ngram_layers = read_ngram_layers(config);
  // full_attention is sparse here too.
  const auto types =
      config.layer_types({"full_attention", "indexed_attention", "linear_attention"});
  const int interval = config["full_attention_interval"].integer_or(4, 1, kMaxLayers);

  const Module model = text_model(g);
  Streams streams(g, specs.streams, embed(g, model, specs.embedding));
  for (int index = 0; index < config.layer_count(); ++index) {
    const Module layer = model.layer(index);
    if (ngram_layers.contains(index)) {
      add_ngram_embedding(g, layer / "ple", streams.settle(layer), specs.streams,
                          read_ngrams(config, specs.embedding));
    }
    const Value x = streams.read(layer / "attn_hyper_connection");
    if (types.empty() ? (index + 1) % interval != 0 : types[index] == "linear_attention") {
      streams.add(gated_delta_net(g, layer / "linear_attn", x, specs.linear_attn));
    } else {
      const Module module = layer / "self_attn";
      streams.add(attend_sparsely(g, module, cache_and_index(g, module, x, specs.self_attn)));
    }
    add_experts(g, layer, streams, specs);
  }
  const Value hidden = streams.settle(model);
  g.begin(Stage::head);
  logits(g, "lm_head", mix_for_head(g, model / "hyper_connection_mixer", hidden, specs.streams),
         head_matrix(g, model, specs.embedding));

  Model result{{.vocab = specs.embedding.vocab,
                .max_positions = specs.self_attn.attention.rope.max_positions},
               specs.embedding};
  config.ignore(
      {"mtp", "num_mtp_layers", "mtp_layer_types"});  // They could change only the drafts.
  offer_qwen_mtp(config, g.checkpoint(), result,
                 [=](Graph& graph, const Module& module, int draft_vocab) {
                   record_mtp(graph, module, hidden, specs, draft_vocab);
                 });
  offer_qwen_vit(config, g.checkpoint(), specs.embedding.hidden, result);
  return result;
}

}  // namespace nybble
