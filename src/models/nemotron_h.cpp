// Nemotron-H, 3 and 3.5. A layer is one norm and one mixer: Mamba2, attention with no positions, an
// MLP, or experts with a sigmoid router. MLPs and experts have no gate, and square their ReLU.
#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "models/families.h"

namespace nybble {
namespace {

// The letters are those of hybrid_override_pattern.
enum class Mixer : char { mamba = 'M', attention = '*', mlp = '-', experts = 'E' };

std::vector<Mixer> read_mixers(const Config& config) {
  static constexpr std::pair<std::string_view, Mixer> kNames[] = {
      {"mamba", Mixer::mamba},
      {"linear_attention", Mixer::mamba},
      {"attention", Mixer::attention},
      {"full_attention", Mixer::attention},
      {"mlp", Mixer::mlp},
      {"moe", Mixer::experts}};
  config.ignore({"num_hidden_layers"});  // As in transformers, the list has the last word.
  const Json pattern = config["hybrid_override_pattern"];
  const Json list = config["layers_block_type"];
  std::vector<Mixer> mixers;
  if (pattern.present() && !list.present()) {
    for (const char letter : pattern.text()) {
      if (std::string_view("M*-E").find(letter) == std::string_view::npos)
        pattern.refuse("but its letters must be M, *, - and E");
      mixers.push_back(static_cast<Mixer>(letter));
    }
  } else {
    for (const Json& name : list.required().items()) {
      const auto* known =
          std::ranges::find(kNames, name.text(), &std::pair<std::string_view, Mixer>::first);
      if (known == std::end(kNames))
        name.refuse("but a layer must be mamba, attention, mlp or moe");
      mixers.push_back(known->second);
    }
  }
  if (std::ssize(mixers) > kMaxLayers || std::ranges::count(mixers, Mixer::attention) == 0) {
    list.otherwise(pattern).refuse(
        format_text("but there must be at most {} layers, and one of attention", kMaxLayers));
  }
  return mixers;
}

void expect_flag(const Config& config, const char* key, bool supported) {
  if (config[key].boolean_or(supported) != supported)
    config[key].refuse("which is not supported for this architecture");
}

StateSpaceSpec read_mamba(const Config& config, float epsilon) {
  config.expect("ssm_state_size", kStateSize);
  config.expect("conv_kernel", kConvWidth);
  config.expect("mamba_hidden_act", "silu");
  expect_flag(config, "use_conv_bias", true);
  expect_flag(config, "use_bias", false);
  expect_flag(config, "mamba_proj_bias", false);
  // transformers prefers these older names, which no published config has.
  for (const char* key : {"mamba_n_groups", "mamba_d_conv", "mamba_conv_bias", "mamba_dt_limit"}) {
    if (config[key].present())
      config[key].refuse("which is an older name; save the config again with transformers");
  }
  // No limit may be given as Infinity, or as an object that spells it.
  if (const Json limit = config["time_step_limit"]; limit.present()) {
    const bool has_top =
        limit.size() != 2 || (!limit.at(1).is_object() && limit.at(1).number(0, HUGE_VAL) < 1e30);
    if (has_top || limit.at(0).number(0, HUGE_VAL) != 0)
      limit.refuse("but a limit on the time step is not supported");
  }
  // For training, or for other kernels. The state is always FP32.
  config.ignore({"expand", "chunk_size", "time_step_min", "time_step_max", "time_step_floor",
                 "time_step_rank", "use_mamba_kernels", "mamba_ssm_cache_dtype"});

  const StateSpaceShape shape{.heads = config["mamba_num_heads"].integer_or(128, 1, kMaxHeads),
                              .head_dim = config["mamba_head_dim"].integer_or(64, 8, 256),
                              .groups = config["n_groups"].integer_or(8, 1, kMaxHeads)};
  if (shape.head_dim % 8 != 0) config["mamba_head_dim"].refuse("but must be a multiple of 8");
  if (shape.heads % shape.groups != 0) {
    fail("config.json: n_groups comes to {}, which does not divide the {} heads of mamba_num_heads",
         shape.groups, shape.heads);
  }
  return {shape, epsilon};
}

ExpertsSpec read_sigmoid_experts(const Config& config) {
  config.expect("n_group", 1);
  config.expect("topk_group", 1);
  config.expect("n_shared_experts", 1);
  const int experts = config.size("n_routed_experts", kMaxExperts);
  return {.route = {.routed = experts,
                    .top_k = config.size("num_experts_per_tok", std::min(kMaxTopK, experts)),
                    .renormalized = config["norm_topk_prob"].boolean_or(true),
                    .sigmoid = true},
          .mlp = {config.size("moe_intermediate_size"), Activation::relu2},
          .scale = static_cast<float>(config["routed_scaling_factor"].number_or(1, 1e-6, 1e6))};
}

// The shared expert has no gate, so it is a plain MLP. It follows the router, which may then run
// beside it.
Value add_experts(const Config& config, Graph& g, const Module& mixer, Value x, Value normed) {
  ExpertsSpec spec = read_sigmoid_experts(config);
  const int experts = spec.route.routed;
  spec.choice_bias = {(mixer / "gate.e_score_correction_bias").full(), {experts}, [](float draw) {
                        return 0.01F * draw;
                      }};
  const Value scores =
      linear(g, mixer, normed,
             {.parts = {{"gate", experts}}, .dtype = OutputType::f32, .role = Role::router});
  const MlpSpec shared{config.size("moe_shared_expert_intermediate_size"), Activation::relu2};
  // The routed experts may work in a narrower space, between two projections.
  const Json latent_size = config["moe_latent_size"];
  const int latent = latent_size.present() ? read_aligned_width(latent_size) : 0;
  const Value input =
      latent == 0 ? normed : linear(g, mixer, normed, {{{"fc1_latent_proj", latent}}});
  x = g.add(x, mlp(g, mixer / "shared_experts", normed, shared));
  const Module module = mixer / "experts";
  if (latent == 0) return g.add(x, routed_experts(g, module, input, scores, spec));

  Value sum = g.add_value(Scalar::f32, latent);
  g.clear((mixer / "latent").name, sum);
  sum = g.add(sum, routed_experts(g, module, input, scores, spec));
  const Value output = rounded(g, mixer / "latent.round", sum);
  return g.add(x, linear(g, mixer, output, {{{"fc2_latent_proj", x.width}}}));
}

void ignore_unused_keys(const Config& config) {
  // Attention has no RoPE and no window, whatever these say.
  config.ignore({"rope_theta", "partial_rotary_factor", "sliding_window"});
  // For kinds of layer that the model may lack, and for its MTP layer.
  config.ignore({"intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok",
                 "moe_intermediate_size", "moe_shared_expert_intermediate_size", "n_group",
                 "topk_group", "norm_topk_prob", "routed_scaling_factor", "moe_latent_size",
                 "num_nextn_predict_layers", "mtp_layers_block_type",
                 "mtp_hybrid_override_pattern"});
  // For training, or for other code. The residual is always FP32.
  config.ignore({"auto_map", "norm_eps", "rms_norm_eps", "hidden_dropout",
                 "rescale_prenorm_residual", "residual_in_fp32", "num_logits_to_keep",
                 "moe_shared_expert_overlap"});
}

}  // namespace

Model record_nemotron_h(const Config& config, Graph& g) {
  ignore_unused_keys(config);
  config.expect("mlp_hidden_act", "relu2");
  const std::vector<Mixer> mixers = read_mixers(config);
  EmbeddingSpec embedding = read_embedding(config);
  embedding.feeds_routers = std::ranges::count(mixers, Mixer::experts) > 0;
  embedding.table = "embeddings";
  embedding.final_norm = "norm_f";
  const NormSpec norm{static_cast<float>(config["layer_norm_epsilon"].number_or(1e-5, 1e-30, 1))};
  const StateSpaceSpec mamba = read_mamba(config, norm.epsilon);
  const AttentionSpec self_attn =
      read_heads(config, {.max_positions = 4096, .kv_heads = 8, .head_dim = 128});

  const Module model =
      g.checkpoint().has_tensors("backbone.", true) ? Module{"backbone."} : text_model(g);
  Value x = embed(g, model, embedding);
  for (int index = 0; index < std::ssize(mixers); ++index) {
    const Module mixer = model.layer(index) / "mixer";
    const Value normed = rms_norm(g, model.layer(index) / "norm", x, norm);
    if (mixers[index] == Mixer::mamba) {
      x = g.add(x, state_space(g, mixer, normed, mamba));
    } else if (mixers[index] == Mixer::attention) {
      x = g.add(x, attention(g, mixer, normed, self_attn));
    } else if (mixers[index] == Mixer::mlp) {
      x = g.add(x, mlp(g, mixer, normed, {config.size("intermediate_size"), Activation::relu2}));
    } else {
      x = add_experts(config, g, mixer, x, normed);
    }
    g.end_layer(x);
  }
  lm_head(g, model, x, norm, embedding);
  return {{.vocab = embedding.vocab, .max_positions = self_attn.rope.max_positions}, embedding};
}

}  // namespace nybble
