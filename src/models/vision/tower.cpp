#include "models/vision/tower.h"

#include <cmath>
#include <utility>

#include "base/error.h"
#include "graph/binding.h"
#include "models/config.h"

namespace nybble {
namespace {

Value embed_patches(Graph& g, const Module& tower, const VitNames& names, const PatchShape& shape,
                    const ImageProcessing& processing) {
  const Module positions = tower / names.position_embedding;
  const VectorId table =
      g.add_vector(SmallTensor{positions.full() + ".weight",
                               {shape.table_side * shape.table_side, shape.width},
                               small_dummy});
  const auto [inputs, residual] = patchify(g, tower, table, shape, processing);

  // A convolution whose stride is its size is a linear layer.
  LinearSpec convolution{.parts = {{names.patch_embedding, shape.width}},
                         .bias = true,
                         .role = Role::tower,
                         .kernel = {kColors, shape.side, shape.side}};
  if (names.has_frames) convolution.kernel = {kColors, shape.frames, shape.side, shape.side};
  return g.add(residual, linear(g, tower, inputs, convolution));
}

Value attend_to_patches(Graph& g, const Module& module, Value x, const VitNames& names,
                        const VitSpec& spec) {
  LinearSpec projections{.bias = true, .role = Role::tower};
  for (const std::string& name : names.qkv) {
    projections.parts.push_back({name, 3 * x.width / static_cast<int>(names.qkv.size())});
  }
  const Value qkv = linear(g, module, x, projections);
  return project(g, module, names.attention_output, attend_patches(g, module, qkv, spec), x.width);
}

}  // namespace

VitSpec read_vit(const Json& vision, const char* depth_key, const char* heads_key) {
  const int width = read_aligned_width(vision["hidden_size"]);
  const auto heads = static_cast<int>(vision[heads_key].integer(1, kMaxHeads));
  if (width % (4 * heads) != 0 || width / heads > kMaxPatchHeadDim) {
    vision[heads_key].refuse(
        format_text("but a head's size must be a multiple of 4, and at most {}", kMaxPatchHeadDim));
  }
  const std::string activation = vision["hidden_act"].text_or("gelu_pytorch_tanh");
  if (activation != "gelu_pytorch_tanh" && activation != "gelu") {
    vision["hidden_act"].refuse("but only gelu and gelu_pytorch_tanh are supported");
  }
  for (const char* key : {"in_channels", "num_channels"})
    vision[key].integer_or(kColors, kColors, kColors);
  return {.patches = {.side = static_cast<int>(vision["patch_size"].integer(1, kMaxPatchSide)),
                      .width = width},
          .heads = {heads, width / heads},
          .depth = static_cast<int>(vision[depth_key].integer(1, kMaxLayers)),
          .intermediate = read_aligned_width(vision["intermediate_size"]),
          .activation = activation == "gelu" ? Gelu::exact : Gelu::tanh};
}

Value vit(Graph& g, const Module& tower, const VitNames& names, const VitSpec& spec,
          const ImageProcessing& processing) {
  g.begin(Stage::tower, processing.merge * processing.merge);
  Value x = embed_patches(g, tower, names, spec.patches, processing);
  for (int index = 0; index < spec.depth; ++index) {
    const Module block = (tower / names.blocks).item(index);
    Value normed = layer_norm(g, block / names.norms[0], x, spec.epsilon);
    x = g.add(x, attend_to_patches(g, block / names.attention, normed, names, spec));
    normed = layer_norm(g, block / names.norms[1], x, spec.epsilon);
    const Module mlp = block / "mlp";
    const Value wide =
        gelu(g, mlp, project(g, mlp, names.mlp[0], normed, spec.intermediate), spec.activation);
    x = g.add(x, project(g, mlp, names.mlp[1], wide, x.width));
  }
  return x;
}

std::vector<float> patch_frequencies(const Json& vision, const PatchHeads& heads,
                                     double default_theta) {
  const double theta = vision["rope_parameters"]["rope_theta"].number_or(default_theta, 1, 1e15);
  const int count = heads.head_dim / 4;
  std::vector<float> frequencies(count);
  for (int j = 0; j < count; ++j)
    frequencies[j] = static_cast<float>(std::pow(theta, -1.0 * j / count));
  return frequencies;
}

Patches patchify(Graph& g, const Module& owner, VectorId table, const PatchShape& shape,
                 const ImageProcessing& processing) {
  const Value inputs = g.add_value(Scalar::bf16, shape.inputs());
  const Value residual = g.add_value(Scalar::f32, shape.width);
  g.record({.name = (owner / "patchify").name,
            .module = owner.full(),
            .problem = PatchifyProblem{shape},
            .writes = {inputs, residual},
            .bind = [=, gain = processing.gain, offset = processing.offset](const Binding& at) {
              return PatchifyArgs{.shape = shape,
                                  .grid = at.step.grid,
                                  .pixels = at.step.pixels,
                                  .gain = gain,
                                  .offset = offset,
                                  .table = at.vector(table),
                                  .inputs = at.value<Bf16>(inputs),
                                  .inputs_stride = inputs.stride(),
                                  .residual = at.value<float>(residual),
                                  .stride = residual.stride()};
            }});
  return {inputs, residual};
}

// Keeps only as many entries as the longest image can have patches on a side.
Patches patchify_by_axis(Graph& g, const Module& owner, const AxisTable& table, PatchShape shape,
                         const ImageProcessing& processing) {
  const int stored = table.size.integer_or(table.default_size, 1, kMaxWidth);
  shape.by_axis = true;
  shape.table_side = processing.tokens_within(processing.max_pixels) * processing.merge;
  if (stored < shape.table_side)
    table.size.refuse(format_text("but an image may have {} patches on a side", shape.table_side));
  SmallTensor tensor{table.name, {2, stored, shape.width}, small_dummy};
  if (table.alternates) tensor.shape = {stored, 2, shape.width};
  const size_t size = size_t{2} * shape.table_side * shape.width;
  const auto read = [=, alternates = table.alternates](Checkpoint& checkpoint) {
    const std::vector<float> all = checkpoint.read_floats(tensor);
    std::vector<float> kept;
    kept.reserve(size);
    for (const ptrdiff_t axis : {0, 1}) {
      for (ptrdiff_t place = 0; place < shape.table_side; ++place) {
        const auto entry =
            all.begin() + (alternates ? 2 * place + axis : axis * stored + place) * shape.width;
        kept.insert(kept.end(), entry, entry + shape.width);
      }
    }
    return kept;
  };
  return patchify(g, owner, g.add_vector(Vector{size, read}), shape, processing);
}

Value attend_patches(Graph& g, const Module& module, Value qkv, const VitSpec& spec) {
  const Value heads = g.add_value(Scalar::bf16, spec.heads.width());
  std::optional<VectorId> frequencies;
  if (!spec.frequencies.empty()) frequencies = g.add_constant(spec.frequencies);
  g.record({.name = (module / "attention").name,
            .module = module.full(),
            .problem = PatchAttentionProblem{spec.heads},
            .reads = {qkv},
            .writes = {heads},
            .bind = [=, shape = spec.heads](const Binding& at) {
              return PatchAttentionArgs{.shape = shape,
                                        .grid = at.step.grid,
                                        .qkv = at.value<Bf16>(qkv),
                                        .stride = qkv.stride(),
                                        .frequencies = at.vector(frequencies),
                                        .out = at.value<Bf16>(heads),
                                        .out_stride = heads.stride()};
            }});
  return heads;
}

Value layer_norm(Graph& g, const Module& module, Value x, float epsilon) {
  x.expect(Scalar::f32);
  const VectorId weight = norm_weight(g, module, x.width, {});
  const VectorId bias = g.add_vector(SmallTensor{module.full() + ".bias", {x.width}, small_dummy});
  const Value out = g.add_value(Scalar::bf16, x.width);
  g.record({.name = module.name,
            .module = module.full(),
            .problem = LayerNormProblem{x.width},
            .reads = {x},
            .writes = {out},
            .bind = [=](const Binding& at) {
              return LayerNormArgs{.residual = at.value<float>(x),
                                   .weight = at.vector(weight),
                                   .bias = at.vector(bias),
                                   .epsilon = epsilon,
                                   .num_tokens = at.step.num_tokens,
                                   .width = x.width,
                                   .out = at.value<Bf16>(out),
                                   .stride = x.stride()};
            }});
  return out;
}

Value merge_patches(Graph& g, Value x, int merge) {
  g.begin(Stage::projector);
  x.width *= merge * merge;
  return x;
}

Value project(Graph& g, const Module& owner, const std::string& name, Value x, int width,
              OutputType dtype, bool bias) {
  return linear(g, owner, x, {{{name, width}}, dtype, bias, Role::tower});
}

Value gelu(Graph& g, const Module& owner, Value x, Gelu form) {
  g.record({.name = (owner / "gelu").name,
            .module = owner.full(),
            .problem = GeluProblem{x.width},
            .reads = {x},
            .writes = {x},
            .bind = [=](const Binding& at) {
              return GeluArgs{form, at.value<Bf16>(x), at.step.num_tokens, x.width, x.stride()};
            }});
  return x;
}

}  // namespace nybble
