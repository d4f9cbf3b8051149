// Gemma 4's ViT. Its blocks are like those of its text: RMS norms before and after each branch and
// of each head, a gated MLP, no biases. A token is the mean of a square of patches.
#include <cmath>

#include "base/error.h"
#include "graph/binding.h"
#include "models/vision/gemma_images.h"

namespace nybble {
namespace {

VitSpec read_gemma_vit(const Json& vision) {
  VitSpec spec = read_vit(vision, "num_hidden_layers", "num_attention_heads");
  vision["num_key_value_heads"].integer(spec.heads.heads, spec.heads.heads);
  vision["head_dim"].integer(spec.heads.head_dim, spec.heads.head_dim);
  if (vision["hidden_activation"].text_or("gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    vision["hidden_activation"].refuse("but only gelu_pytorch_tanh is supported");
  if (vision["use_clipped_linears"].boolean_or(false))
    vision["use_clipped_linears"].refuse("which is not supported");
  spec.epsilon = static_cast<float>(vision["rms_norm_eps"].number_or(1e-6, 0, 1));
  spec.frequencies = patch_frequencies(vision, spec.heads, 100);
  return spec;
}

Value embed_gemma_patches(Graph& g, const Module& module, const Json& size, PatchShape shape,
                          const ImageProcessing& processing) {
  const AxisTable table{(module / "position_embedding_table").full(), size, 10240};
  const auto [inputs, residual] = patchify_by_axis(g, module, table, shape, processing);
  return g.add(residual, project(g, module, "input_proj", inputs, shape.width, OutputType::bf16,
                                 /*bias=*/false));
}

// A head's first half turns by the patch's column and its second by its row, each within itself.
// This is where patch_attention finds those elements.
std::vector<int32_t> gemma_head_order(int dim) {
  std::vector<int32_t> sources(size_t{3} * dim);
  constexpr int kQuarters[] = {2, 0, 3, 1};
  for (int i = 0; i < dim; ++i) {
    sources[i] = sources[dim + i] = kQuarters[i / (dim / 4)] * (dim / 4) + i % (dim / 4);
    sources[2 * dim + i] = i;
  }
  return sources;
}

// Scores are not divided by the root of the head's size, so the queries make up for that.
void norm_gemma_heads(Graph& g, const Module& module, Value qkv, const VitSpec& spec) {
  const int dim = spec.heads.head_dim;
  const std::vector<int32_t> order = gemma_head_order(dim);
  const Vector queries = g.vector(norm_weight(g, module / "q_norm", dim, {}));
  const Vector keys = g.vector(norm_weight(g, module / "k_norm", dim, {}));
  const auto read = [=](Checkpoint& checkpoint) {
    const std::vector<float> query = queries.read(checkpoint);
    const std::vector<float> key = keys.read(checkpoint);
    std::vector<float> all(order.size(), 1);
    for (int i = 0; i < dim; ++i) {
      all[i] = query[order[i]] * std::sqrt(static_cast<float>(dim));
      all[dim + i] = key[order[i]];
    }
    return all;
  };
  const VectorId weights = g.add_vector(Vector{order.size(), read});
  const VectorId sources = g.add_indices(order);
  g.record({.name = (module / "norm_heads").name,
            .module = module.full(),
            .problem = NormHeadsProblem{spec.heads},
            .reads = {qkv},
            .writes = {qkv},
            .bind = [=, shape = spec.heads, epsilon = spec.epsilon](const Binding& at) {
              return NormHeadsArgs{shape,
                                   at.value<Bf16>(qkv),
                                   qkv.stride(),
                                   at.step.num_tokens,
                                   at.vector(weights),
                                   at.indices(sources),
                                   epsilon};
            }});
}

Value wrapped_linear(Graph& g, const Module& owner, const std::string& name, Value x, int width) {
  return project(g, owner, name + ".linear", x, width, OutputType::bf16, /*bias=*/false);
}

Value gemma_block(Graph& g, const Module& block, Value x, const VitSpec& spec) {
  const NormSpec norm{spec.epsilon};
  const Module attention = block / "self_attn";
  const Value qkv = linear(g, attention, rms_norm(g, block / "input_layernorm", x, norm),
                           {.parts = {{"q_proj.linear", x.width},
                                      {"k_proj.linear", x.width},
                                      {"v_proj.linear", x.width}},
                            .role = Role::tower});
  norm_gemma_heads(g, attention, qkv, spec);
  const Value heads = attend_patches(g, attention, qkv, spec);
  x = add_normed(g, block / "post_attention_layernorm", x,
                 wrapped_linear(g, attention, "o_proj", heads, x.width), norm);

  const Module mlp = block / "mlp";
  const Value normed = rms_norm(g, block / "pre_feedforward_layernorm", x, norm);
  const Value gate = wrapped_linear(g, mlp, "gate_proj", normed, spec.intermediate);
  const Value up = wrapped_linear(g, mlp, "up_proj", normed, spec.intermediate);
  apply_gate(g, mlp, Activation::geglu, gate, up);
  return add_normed(g, block / "post_feedforward_layernorm", x,
                    wrapped_linear(g, mlp, "down_proj", up, x.width), norm);
}

// Begins Stage::projector.
Value pool_gemma_patches(Graph& g, const Module& tower, Value x, int each, bool standardizes) {
  g.begin(Stage::projector);
  const auto vector = [&](const char* name, float otherwise, float (*dummy)(float)) {
    return standardizes ? g.add_vector(SmallTensor{(tower / name).full(), {x.width}, dummy})
                        : g.add_constant(std::vector(x.width, otherwise));
  };
  const VectorId bias = vector("std_bias", 0, small_dummy);
  const VectorId scale = vector("std_scale", 1, [](float draw) { return 0.5F + draw; });
  const float factor = std::sqrt(static_cast<float>(x.width)) / static_cast<float>(each);
  const Value out = g.add_value(Scalar::f32, x.width);
  g.record({.name = (tower / "pooler").name,
            .module = tower.full(),
            .problem = PoolPatchesProblem{x.width},
            .reads = {x},
            .writes = {out},
            .bind = [=](const Binding& at) {
              return PoolPatchesArgs{at.value<float>(x),
                                     each,
                                     factor,
                                     at.vector(bias),
                                     at.vector(scale),
                                     at.step.num_tokens,
                                     x.width,
                                     at.value<float>(out),
                                     x.stride()};
            }});
  return out;
}

Value record_gemma_vit(Graph& g, const Module& tower, const Json& vision,
                       ImageProcessing& processing) {
  const VitSpec spec = read_gemma_vit(vision);
  for (int color = 0; color < kColors; ++color) {  // The model itself goes on to [-1, 1].
    processing.gain[color] *= 2;
    processing.offset[color] = 2 * processing.offset[color] - 1;
  }
  const int each = processing.merge * processing.merge;
  g.begin(Stage::tower, each);
  Value x = embed_gemma_patches(g, tower / "patch_embedder", vision["position_embedding_size"],
                                spec.patches, processing);
  for (int index = 0; index < spec.depth; ++index)
    x = gemma_block(g, (tower / "encoder.layers").item(index), x, spec);
  return pool_gemma_patches(g, tower, x, each, vision["standardize"].boolean_or(false));
}

}  // namespace

const GemmaTower kGemmaVit{"vision_tower", record_gemma_vit};

}  // namespace nybble
