// Muse-Glimmer's text model. Three layers in a window alternate with one that has no positions.
// Attention has a gate, and every branch a norm before and after it, which scales by 1 + w.
#include <cmath>

#include "base/error.h"
#include "models/families.h"

namespace nybble {
namespace {

std::vector<AttentionSpec> read_layers(const Config& config, float epsilon) {
  AttentionSpec spec =
      read_attention(config, {.max_positions = 131072, .kv_heads = 2, .head_dim = 128});
  spec.qk_norm = NormSpec{.epsilon = epsilon, .weightless = true};
  spec.scale = static_cast<float>(config["qk_scale_factor"].number_or(3.87, 1e-6, 1e6) /
                                  std::sqrt(spec.head_dim));
  spec.gate_proj = true;
  const int window = config.size_or("sliding_window", 2048, kMaxPositions);
  const auto types = config.layer_types({"full_attention", "sliding_attention"});
  const int count = config.layer_count();
  const Json thetas = config["layer_rope_theta"];
  if (thetas.present() && std::ssize(thetas.items()) != count) {
    thetas.refuse(format_text("but there are {} layers", count));
  }
  const double theta = config.rope("rope_theta").number_or(10000, 1, 1e15);

  std::vector layers(count, spec);
  for (int index = 0; index < count; ++index) {
    const bool is_fourth = (count - 1 - index) % 4 == 0;  // from the end
    const bool full = types.empty() ? is_fourth : types[index] == "full_attention";
    layers[index].window = full ? 0 : window;
    const double own = thetas.present() ? thetas.at(index).number(0, 1e15) : is_fourth ? 0 : theta;
    if (own != 0 && own != theta)
      thetas.at(index).refuse(format_text("but only 0 and rope_theta, {}, are supported", theta));
    if (own == 0) layers[index].rope = {.max_positions = spec.rope.max_positions};
  }
  return layers;
}

}  // namespace

Model record_muse_glimmer(const Config& config, Graph& g) {
  config.expect("hidden_activation", "silu");
  config.ignore({"vision_config", "out_hidden_size", "projector_hidden_act",
                 "projector_hidden_size"});  // for images
  const EmbeddingSpec embedding = read_embedding(config);
  const NormSpec final_norm = read_norm(config, 1e-5);
  const NormSpec before{final_norm.epsilon, /*one_plus=*/true};
  const NormSpec after{static_cast<float>(config["post_norm_eps"].number_or(1e-8, 1e-30, 1)),
                       /*one_plus=*/true};
  const std::vector<AttentionSpec> self_attn = read_layers(config, before.epsilon);
  const MlpSpec swiglu{config.size("intermediate_size")};
  const auto multiplier =
      static_cast<float>(config["output_multiplier"].number_or(1 / std::sqrt(26.0), 1e-6, 1e6));
  const auto cap = static_cast<float>(config["final_logit_softcapping"].number_or(20, 1e-3, 1e6));

  const Module model = text_model(g);
  Value x = wide_norm(g, model / "embed_norm", embed(g, model, embedding),
                      {.epsilon = before.epsilon, .weightless = true});
  for (int index = 0; index < config.layer_count(); ++index) {
    const Module layer = model.layer(index);
    Value normed = rms_norm(g, layer / "input_layernorm", x, before);
    Value branch = attention(g, layer / "self_attn", normed, self_attn[index]);
    x = add_normed(g, layer / "post_attention_layernorm", x, branch, after);
    normed = rms_norm(g, layer / "pre_feedforward_layernorm", x, before);
    branch = mlp(g, layer / "mlp", normed, swiglu);
    x = add_normed(g, layer / "post_feedforward_layernorm", x, branch, after);
    g.end_layer(x);
  }
  scaled(g, "logit_cap", lm_head(g, model, x, final_norm, embedding), multiplier, cap);
  return {{.vocab = embedding.vocab, .max_positions = self_attn[0].rope.max_positions}, embedding};
}

}  // namespace nybble
