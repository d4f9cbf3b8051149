#include "models/drafters/block.h"

#include "base/error.h"
#include "checkpoint/with_drafter.h"
#include "graph/binding.h"

namespace nybble {
namespace {

// The layers' outputs, side by side.
Value tap_layers(Graph& g, const Module& drafter, const BlockDrafterSpec& spec) {
  const Value taps = g.add_value(Scalar::bf16, static_cast<int>(spec.taps.size()) * spec.hidden);
  for (int index = 0; index < std::ssize(spec.taps); ++index) {
    const int layer = spec.taps[index];
    g.record_after_layer(
        layer, round_rows(drafter / "tap", g.layer_output(layer), taps, index * spec.hidden));
  }
  return taps;
}

// The two convolutions around a branch. Each token's own kernels come from the branch's input.
class ConvPair {
 public:
  ConvPair(Graph& g, const Module& module, Value normed, const BlockConvShape& shape)
      : module_(module),
        shape_(shape),
        base_(g.add_vector({(module / "base_kernel").full(),
                            {2, shape.taps, shape.width},
                            [](float draw) { return draw; }})),
        dynamic_(linear(g, module, normed,
                        {{{"kernel_projection", 2 * shape.taps * shape.groups()}}})) {}

  Value before(Graph& g, Value normed) const {
    const Value out = g.add_value(Scalar::bf16, normed.width);
    record(g, 0, normed, out);
    return out;
  }
  void add_after(Graph& g, Value residual, Value branch) const { record(g, 1, branch, residual); }

 private:
  void record(Graph& g, int side, Value x, Value out) const {
    std::vector<Value> reads = {x, dynamic_};
    if (side == 1) reads.push_back(out);
    g.record({.name = (module_ / (side == 0 ? "before" : "after")).name,
              .module = module_.full(),
              .problem = BlockConvProblem{shape_},
              .reads = reads,
              .writes = {out},
              .bind = [=, shape = shape_, base = base_, dynamic = dynamic_](const Binding& at) {
                return BlockConvArgs{
                    .shape = shape,
                    .x = at.value<Bf16>(x),
                    .stride = x.stride(),
                    .base = at.vector(base) + side * shape.taps * shape.width,
                    .dynamic = at.value<Bf16>(dynamic) + side * shape.taps * shape.groups(),
                    .dynamic_stride = dynamic.stride(),
                    .num_tokens = at.step.num_tokens,
                    .block_len = at.step.block_len,
                    .out = side == 0 ? at.value<Bf16>(out) : nullptr,
                    .residual = side == 1 ? at.value<float>(out) : nullptr};
              }});
  }

  Module module_;
  BlockConvShape shape_;
  VectorId base_;
  Value dynamic_;
};

// x + branch(normed), inside the convolutions of `conv` if the drafter has any.
template <class Branch>
Value add_branch(Graph& g, const Module& conv, Value x, Value normed, const BlockDrafterSpec& spec,
                 const Branch& branch) {
  if (!spec.conv) return g.add(x, branch(normed));
  const ConvPair pair(g, conv, normed, *spec.conv);
  pair.add_after(g, x, branch(pair.before(g, normed)));
  g.begin(g.stage());
  return x;
}

Matrix token_table(const Module& module, int vocab, int rank) {
  return {.module = module.full(),
          .size_n = vocab,
          .size_k = rank,
          .role = Role::embedding,
          .is_bare = true};
}

struct Candidates {
  Value tokens;
  Value logits;
};

Candidates top_tokens(Graph& g, const Module& drafter, Value logits, int count) {
  const TopTokensShape shape{logits.width, count};
  const Candidates best{g.add_value(Scalar::i32, count), g.add_value(Scalar::f32, count)};
  g.record({.name = (drafter / "top_tokens").name,
            .module = drafter.full(),
            .problem = TopTokensProblem{shape},
            .reads = {logits},
            .writes = {best.tokens, best.logits},
            .bind = [=](const Binding& at) {
              return TopTokensArgs{.shape = shape,
                                   .logits = at.value<float>(logits),
                                   .stride = logits.stride(),
                                   .num_tokens = at.step.num_tokens,
                                   .tokens = at.value<Token>(best.tokens),
                                   .top_logits = at.value<float>(best.logits)};
            }});
  return best;
}

// Step::tokens starts with each sequence's last token.
void choose_drafts(Graph& g, const Module& drafter, Value hidden, Value logits,
                   const BlockDrafterSpec& spec) {
  const auto [count, rank] = spec.choice;
  const Candidates best = top_tokens(g, drafter, logits, count);
  std::vector<Value> reads = {best.tokens, best.logits};
  if (rank > 0) {
    Module selector = drafter / "candidate_selector";
    selector.narrowed = false;
    const auto rows_of = [&](const char* codebook, std::optional<Value> listed) {
      const Module table = selector / codebook;
      return look_up(g, table.name, token_table(table, spec.vocab, rank), listed,
                     listed ? spec.choice.candidates : 1);
    };
    reads.insert(reads.end(),
                 {linear(g, selector, hidden, {{{"hidden_projection", rank}}, OutputType::f32}),
                  rows_of("predecessor_codebook", {}), rows_of("predecessor_codebook", best.tokens),
                  rows_of("successor_codebook", best.tokens)});
  }
  const Value scores = g.add_value(Scalar::f32, count);
  g.record({.name = (drafter / "choose_drafts").name,
            .module = drafter.full(),
            .problem = ChooseDraftsProblem{spec.choice},
            .reads = reads,
            .writes = {scores},
            .bind = [=, shape = spec.choice, multiplier = spec.logit_multiplier,
                     cap = spec.logit_cap](const Binding& at) {
              ChooseDraftsArgs args = *at.step.choice;
              args.shape = shape;
              args.tokens = at.value<Token>(best.tokens);
              args.logits = at.value<float>(best.logits);
              args.multiplier = multiplier;
              args.cap = cap;
              args.scores = at.value<float>(scores);
              if (shape.rank == 0) return args;
              args.hidden = at.value<float>(reads[2]);
              args.anchors = at.value<float>(reads[3]);
              args.predecessors = at.value<float>(reads[4]);
              args.successors = at.value<float>(reads[5]);
              return args;
            }});
}

void markov_bias(Graph& g, const Module& head, const BlockDrafterSpec& spec) {
  const Module first = head / "markov_w1";
  const Module second = head / "markov_w2";
  const Value previous = look_up(g, first.name, token_table(first, spec.vocab, spec.bias_rank));
  logits(g, second.name, rounded(g, head / "round", previous),
         {.module = second.full(),
          .size_n = spec.vocab,
          .size_k = spec.bias_rank,
          .narrowed = head.narrowed},
         /*accumulate=*/true);
}

}  // namespace

void require_match(const Graph& g, const EmbeddingSpec& model, const BlockDrafterSpec& spec) {
  const auto expect = [](const char* key, int wanted, int real) {
    if (wanted == real) return;
    fail("it is for another model: its {} is {}, and this model's is {}", key, wanted, real);
  };
  if (g.num_layers() == 0) {
    fail("it reads one residual stream, and this model has several; use the method mtp or ngram");
  }
  expect("hidden_size", spec.hidden, model.hidden);
  expect("vocab_size", spec.vocab, model.vocab);
  expect("count of the model's layers", spec.target_layers.value_or(g.num_layers()),
         g.num_layers());
  for (const int layer : spec.taps) {
    if (layer >= 0 && layer < g.num_layers()) continue;
    fail("it is for another model: it reads layer {}, and this model's end at {}", layer,
         g.num_layers() - 1);
  }
}

void block_drafter(Graph& g, const EmbeddingSpec& model, const BlockDrafterSpec& spec,
                   bool narrowed) {
  const Module drafter{"", std::string(kDrafterPrefix.substr(0, kDrafterPrefix.size() - 1)),
                       narrowed};
  const Module layers = drafter / "layers";
  for (const char* shared : {"embed_tokens", "lm_head"}) {
    g.checkpoint().pass_over((drafter / shared).full(),
                             "the drafter's copy: it takes the model's own");
  }
  g.checkpoint().pass_over((drafter / "confidence_head").full(),
                           "the drafter's confidence head: it is not used");
  const Value taps = tap_layers(g, drafter, spec);

  // The context's queries are of no use, but this way it needs no weights or operations of its own.
  g.begin(Stage::draft_cache);
  const Value joined = linear(g, drafter, taps, {{{"fc", spec.hidden}}, OutputType::f32});
  const Value context = rms_norm(g, drafter / "hidden_norm", joined, spec.norm);
  std::vector<AttentionCache> caches;
  for (int index = 0; index < std::ssize(spec.attention); ++index) {
    const Module self_attn = layers.item(index) / "self_attn";
    g.begin(Stage::draft_cache);
    caches.push_back(attention_cache(g, self_attn, context, spec.attention[index]));
    cache_qkv(g, self_attn, context, spec.attention[index], caches.back());
  }

  // The block's own keys and values lie past the context, where the next step overwrites them.
  g.begin(Stage::draft_layer);
  Value x = embed(g, text_model(g), model);
  for (int index = 0; index < std::ssize(spec.attention); ++index) {
    const Module layer = layers.item(index);
    Value normed = rms_norm(g, layer / "input_layernorm", x, spec.norm);
    x = add_branch(g, layer / "attention_conv", x, normed, spec, [&](Value input) {
      const Module self_attn = layer / "self_attn";
      return attend(g, self_attn,
                    cache_qkv(g, self_attn, input, spec.attention[index], caches[index]));
    });
    normed = rms_norm(g, layer / "post_attention_layernorm", x, spec.norm);
    x = add_branch(g, layer / "mlp_conv", x, normed, spec,
                   [&](Value input) { return mlp(g, layer / "mlp", input, spec.mlp); });
  }

  g.begin(Stage::draft_head);
  const Value hidden = rms_norm(g, drafter / "norm", x, spec.norm);
  const Value scores = logits(g, "lm_head", hidden, head_matrix(g, text_model(g), model));
  if (!spec.layout.has_bias) return choose_drafts(g, drafter, hidden, scores, spec);
  g.begin(Stage::draft_bias);
  markov_bias(g, drafter / "markov_head", spec);
}

}  // namespace nybble
