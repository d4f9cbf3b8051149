// The operations that a vision tower needs besides linear layers. A launch takes one image, with a
// row for each of its patches.
#pragma once

#include <array>

#include "ops/contract.h"

namespace nybble {

// An image's patches. They are ordered by squares of merge x merge, each of which later becomes one
// token. The squares, and the patches within one, go row by row.
struct PatchGrid {
  int rows = 0;  // both are multiples of `merge`
  int columns = 0;
  int merge = 1;

  struct Place {
    int row;
    int column;
  };

  NYBBLE_ANYWHERE int count() const { return rows * columns; }
  NYBBLE_ANYWHERE Place place(int patch) const {
    const int square = patch / (merge * merge);
    const int squares_in_row = columns / merge;
    return {square / squares_in_row * merge + patch / merge % merge,
            square % squares_in_row * merge + patch % merge};
  }
};

inline constexpr int kColors = 3;

struct PatchShape {
  int side = 0;          // pixels
  int frames = 1;        // a still image is repeated for each
  int table_side = 0;    // of the square table of position embeddings
  int width = 0;         // of an embedding
  bool by_axis = false;  // see PatchifyArgs

  NYBBLE_ANYWHERE int inputs() const { return kColors * frames * side * side; }
  std::string key() const;
  bool operator==(const PatchShape&) const = default;
};

// Starts a tower. A patch's inputs are level * gain + offset, as [color][frame][y][x]. Its residual
// is the table's bilinear interpolation at its place, where the corners of both grids coincide.
//
// With `by_axis`, inputs are [y][x][color], and the table is [2, table_side, width]. The residual
// is the sum of its column's entry in the first half and its row's in the second.
struct PatchifyArgs {
  static constexpr std::string_view kOp = "patchify";
  PatchShape shape;
  PatchGrid grid;
  const uint8_t* pixels;  // [rows * side][columns * side][kColors]
  std::array<float, kColors> gain;
  std::array<float, kColors> offset;
  const float* table;  // [table_side, table_side, width]
  Bf16* inputs;        // [patches, shape.inputs()]
  int inputs_stride;
  float* residual;  // [patches, width]
  int stride;
};
using PatchifyProblem = ShapeProblem<PatchifyArgs, PatchShape>;

// out = weight * (x - mean(x)) / sqrt(variance(x) + epsilon) + bias, for each row x.
struct LayerNormArgs {
  static constexpr std::string_view kOp = "layer_norm";
  const float* residual;
  const float* weight;  // [width]
  const float* bias;    // [width]
  float epsilon;
  int num_tokens;
  int width;  // a multiple of 4
  Bf16* out;
  int stride;  // of residual and of out
};
using LayerNormProblem = WidthProblem<LayerNormArgs>;

enum class Gelu : uint8_t { exact, tanh };

// The tanh form is also x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
inline constexpr float kGeluLinear = 1.5957691216F;
inline constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// x = gelu(x), in place.
struct GeluArgs {
  static constexpr std::string_view kOp = "gelu";
  Gelu form;
  Bf16* x;
  int num_tokens;
  int width;  // a multiple of 8
  int stride;
};
using GeluProblem = WidthProblem<GeluArgs>;

inline constexpr int kMaxPatchHeadDim = 72;

struct PatchHeads {
  int heads = 0;
  int head_dim = 0;  // a multiple of 4, at most kMaxPatchHeadDim

  NYBBLE_ANYWHERE int width() const { return heads * head_dim; }
  std::string key() const;
  bool operator==(const PatchHeads&) const = default;
};

// Attention of every patch to all of them, with scores divided by sqrt(head_dim).
//
// With frequencies, queries and keys are rotated first. Element j pairs with j + head_dim / 2. The
// first half of the pairs turn by the patch's row times their frequency, and the others likewise by
// its column. The angles are rounded to FP32.
struct PatchAttentionArgs {
  static constexpr std::string_view kOp = "patch_attention";
  PatchHeads shape;
  PatchGrid grid;
  const Bf16* qkv;  // [patches, 3 * shape.width()]
  int stride;
  const float* frequencies;  // [head_dim / 4] or null
  Bf16* out;                 // [patches, shape.width()]
  int out_stride;

  NYBBLE_ANYWHERE float angle(PatchGrid::Place place, int pair) const {
    const int quarter = shape.head_dim / 4;
    if (frequencies == nullptr) return 0;
    return pair < quarter ? static_cast<float>(place.row) * frequencies[pair]
                          : static_cast<float>(place.column) * frequencies[pair - quarter];
  }
};
using PatchAttentionProblem = ShapeProblem<PatchAttentionArgs, PatchHeads>;

namespace reference {

std::vector<double> patch_inputs(const PatchifyArgs& args);
std::vector<double> patch_positions(const PatchifyArgs& args);  // the residual
std::vector<double> layer_norm(const LayerNormArgs& args);
std::vector<double> gelu(const GeluArgs& args);
std::vector<Sum> patch_attention(const PatchAttentionArgs& args);

}  // namespace reference
}  // namespace nybble
