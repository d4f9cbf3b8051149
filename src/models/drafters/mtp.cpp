#include "models/drafters/mtp.h"

#include "graph/binding.h"

namespace nybble {
namespace {

// [norm(embedding) | norm(final_norm(hidden))]. A drafter's own hidden states are gathered.
Value draft_input(Graph& g, const Module& module, const Module& final_norm, const MtpSpec& spec) {
  const int width = spec.hidden.width;
  const Value hidden = spec.hidden;
  const Value embedded = embed(g, spec.model, spec.embedding);
  const VectorId token_weight = norm_weight(g, module / "pre_fc_norm_embedding", width, spec.norm);
  const VectorId final_weight = norm_weight(g, final_norm, width, spec.norm);
  const VectorId hidden_weight = norm_weight(g, module / "pre_fc_norm_hidden", width, spec.norm);
  const bool gathers = g.stage() == Stage::draft_next_input;
  const float epsilon = spec.norm.epsilon;
  const Value out = g.add_value(Scalar::bf16, 2 * width);
  g.record({.name = (module / "pre_fc_norm").name,
            .module = module.full(),
            .problem = DraftInputProblem{width},
            .reads = {embedded, hidden},
            .writes = {out},
            .bind = [=](const Binding& at) {
              return DraftInputArgs{.embedded = at.value<float>(embedded),
                                    .hidden = at.value<float>(hidden),
                                    .gather = gathers ? at.step.gather : nullptr,
                                    .stride = hidden.stride(),
                                    .token_weight = at.vector(token_weight),
                                    .final_weight = at.vector(final_weight),
                                    .hidden_weight = at.vector(hidden_weight),
                                    .epsilon = epsilon,
                                    .num_tokens = at.step.num_tokens,
                                    .width = width,
                                    .out = at.value<Bf16>(out),
                                    .out_stride = out.stride()};
            }});
  return out;
}

}  // namespace

// The layer's residual stream takes the place of the model's, where its next draft step finds it.
void mtp(Graph& g, const Module& module, const MtpSpec& spec) {
  g.begin(Stage::draft_first_input);
  Value input = draft_input(g, module, spec.model / "norm", spec);
  g.begin(Stage::draft_next_input);
  input = g.overwrite(input, draft_input(g, module, module / "norm", spec));

  g.begin(Stage::draft_cache);
  const Module layer = module / "layers.0";
  Value x = g.overwrite(spec.hidden,
                        linear(g, module, input, {{{"fc", spec.hidden.width}}, OutputType::f32}));
  Value normed = rms_norm(g, layer / "input_layernorm", x, spec.norm);
  const AttentionCache cache = attention_cache(g, layer / "self_attn", normed, spec.attention);
  const CachedQkv qkv = cache_qkv(g, layer / "self_attn", normed, spec.attention, cache);

  g.begin(Stage::draft_layer);
  x = g.add(x, attend(g, layer / "self_attn", qkv));
  normed = rms_norm(g, layer / "post_attention_layernorm", x, spec.norm);
  x = g.add(x, feed_forward(g, layer / "mlp", normed, spec.feed_forward));

  draft_heads(g, module, head_matrix(g, spec.model, spec.embedding), spec.draft_vocab,
              [&] { return rms_norm(g, module / "norm", x, spec.norm); });
}

void draft_heads(Graph& g, const Module& module, const Matrix& head, int draft_vocab,
                 const std::function<Value()>& final_norm) {
  Matrix draft_head = head;
  draft_head.narrowed = module.narrowed;
  draft_head.leading_n = draft_vocab;
  g.begin(Stage::draft_head);
  logits(g, (module / "draft_head").name, final_norm(), draft_head);
  g.begin(Stage::draft_full_head);
  logits(g, "lm_head", final_norm(), head);
}

}  // namespace nybble
