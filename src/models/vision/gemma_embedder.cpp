// What Gemma 4 12B has in place of a ViT: one linear layer over all of a token's pixels, with a
// LayerNorm before it, after it, and after the position is added.
#include <utility>

#include "base/error.h"
#include "graph/binding.h"
#include "models/vision/gemma_images.h"

namespace nybble {
namespace {

constexpr float kEmbedderEpsilon = 1e-5F;  // PyTorch's default, which no key changes

// A BF16 value in FP32, or added to `sum` in place.
Value widen_rows(Graph& g, const Module& module, Value x, std::optional<Value> sum = {}) {
  const Value out = sum ? *sum : g.add_value(Scalar::f32, x.width);
  g.record({.name = (module / "widen").name,
            .module = module.full(),
            .problem = WidenRowsProblem{x.width},
            .reads = sum ? std::vector{x, out} : std::vector{x},
            .writes = {out},
            .bind = [=, adds = sum.has_value()](const Binding& at) {
              return WidenRowsArgs{.x = at.value<Bf16>(x),
                                   .adds = adds,
                                   .num_tokens = at.step.num_tokens,
                                   .width = x.width,
                                   .out = at.value<float>(out),
                                   .stride = x.stride()};
            }});
  return out;
}

Value record_gemma_embedder(Graph& g, const Module& tower, const Json& vision,
                            ImageProcessing& processing) {
  processing.patch *= std::exchange(processing.merge, 1);
  if (processing.patch % 2 != 0 || processing.patch > kMaxPatchSide) {
    fail(
        "config.json: patch_size times pooling_kernel_size is {}, but must be even, and at most {}",
        processing.patch, kMaxPatchSide);
  }
  const PatchShape shape{.side = processing.patch,
                         .width = read_aligned_width(vision["mm_embed_dim"])};
  const AxisTable table{(tower / "pos_embedding").full(), vision["mm_posemb_size"], 1120,
                        /*alternates=*/true};
  const auto norm = [&](const char* name, Value x) {
    return layer_norm(g, tower / name, x, kEmbedderEpsilon);
  };

  g.begin(Stage::tower);
  const auto [pixels, positions] = patchify_by_axis(g, tower, table, shape, processing);
  Value x = norm("patch_ln1", widen_rows(g, tower / "pixels", pixels));
  x = norm("patch_ln2", project(g, tower, "patch_dense", x, shape.width, OutputType::f32));
  x = norm("pos_norm", widen_rows(g, tower / "patch_ln2", x, positions));
  g.begin(Stage::projector);
  return widen_rows(g, tower / "pos_norm", x);
}

}  // namespace

const GemmaTower kGemmaEmbedder{"vision_embedder", record_gemma_embedder};

}  // namespace nybble
