// Qwen3.5, 3.6 and 3.8, dense or with experts: Gated DeltaNet layers between gated attention
// layers, an MTP layer and a vision tower. Every norm but the delta rule's own scales by 1 + w.
#include "models/qwen3_5.h"

#include <algorithm>

#include "base/error.h"
#include "models/drafters/mtp.h"
#include "models/vision/qwen_vit.h"

namespace nybble {

GatedDeltaSpec read_gated_delta(const Config& config, float epsilon) {
  config.expect("linear_key_head_dim", kDeltaHeadDim);
  config.expect("linear_value_head_dim", kDeltaHeadDim);
  config.expect("linear_conv_kernel_dim", kConvWidth);
  config.ignore({"mamba_ssm_dtype"});  // The state is always FP32.
  const int key_heads = config["linear_num_key_heads"].integer_or(16, 1, kMaxHeads);
  const int value_heads = config["linear_num_value_heads"].integer_or(32, 1, kMaxHeads);
  if (value_heads % key_heads != 0) {
    config["linear_num_key_heads"].refuse(
        format_text("which does not divide the {} value heads", value_heads));
  }
  return {key_heads, value_heads, epsilon};
}

AttentionSpec read_gated_attention(const Config& config, const NormSpec& norm) {
  if (!config["attn_output_gate"].boolean_or(true)) {
    config["attn_output_gate"].refuse("which is not supported for this architecture");
  }
  AttentionSpec spec =
      read_attention(config, {.max_positions = 32768, .head_dim = 256, .rotary_share = 0.25});
  spec.rope.sections = read_mrope_sections(config);
  spec.qk_norm = norm;
  spec.gated = true;
  return spec;
}

// The tensors decide whether there is one: exporters drop the layer and leave its count.
void offer_qwen_mtp(const Config& config, const Checkpoint& checkpoint, Model& model,
                    const std::function<void(Graph&, const Module&, int draft_vocab)>& record) {
  const bool declared = config["mtp_num_hidden_layers"].integer_or(0, 0, kMaxLayers) > 0;
  config.ignore({"mtp_use_dedicated_embeddings"});  // It could change only the drafts.
  // Ids follow the order of the merges, so common tokens come first. The Chinese ones begin at
  // about two fifths of the vocabulary.
  const int draft_vocab = std::min(model.info.vocab, round_up(model.info.vocab * 2 / 5 + 1, 128));
  for (const std::string name : {"mtp", "model.mtp"}) {
    if (!checkpoint.has_tensors(name + ".", declared)) continue;
    model.record_mtp = [=](Graph& g, bool narrowed) {
      record(g, {"", name, narrowed}, draft_vocab);
      return draft_vocab;
    };
    return;
  }
}

namespace {

Model record(const Config& config, Graph& g, bool has_experts) {
  EmbeddingSpec embedding = read_embedding(config);
  embedding.feeds_routers = has_experts;
  const NormSpec norm{read_norm(config).epsilon, /*one_plus=*/true};
  const AttentionSpec self_attn = read_gated_attention(config, norm);
  const GatedDeltaSpec linear_attn = read_gated_delta(config, norm.epsilon);
  const auto mlps =
      has_experts ? read_experts(config, /*has_shared_expert=*/true) : read_mlps(config);
  const auto types = config.layer_types({"full_attention", "linear_attention"});
  const int interval = config["full_attention_interval"].integer_or(4, 1, kMaxLayers);

  const Module model = text_model(g);
  Value x = embed(g, model, embedding);
  for (int index = 0; index < config.layer_count(); ++index) {
    const bool full =
        types.empty() ? (index + 1) % interval == 0 : types[index] == "full_attention";
    const Module layer = model.layer(index);
    Value normed = rms_norm(g, layer / "input_layernorm", x, norm);
    x = g.add(x, full ? attention(g, layer / "self_attn", normed, self_attn)
                      : gated_delta_net(g, layer / "linear_attn", normed, linear_attn));
    normed = rms_norm(g, layer / "post_attention_layernorm", x, norm);
    x = g.add(x, feed_forward(g, layer / "mlp", normed, mlps[index]));
    g.end_layer(x);
  }
  lm_head(g, model, x, norm, embedding);

  Model result{{.vocab = embedding.vocab, .max_positions = self_attn.rope.max_positions},
               embedding};
  // The MTP layer has experts if any layer has, and MoeSpec is the later alternative.
  const FeedForwardSpec mtp_mlp = *std::ranges::max_element(mlps, {}, &FeedForwardSpec::index);
  offer_qwen_mtp(config, g.checkpoint(), result,
                 [=](Graph& graph, const Module& module, int draft_vocab) {
                   mtp(graph, module, {model, x, embedding, norm, self_attn, mtp_mlp, draft_vocab});
                 });
  offer_qwen_vit(config, g.checkpoint(), embedding.hidden, result);
  return result;
}

}  // namespace

Model record_qwen3_5(const Config& config, Graph& g) { return record(config, g, false); }
Model record_qwen3_5_moe(const Config& config, Graph& g) { return record(config, g, true); }

}  // namespace nybble
