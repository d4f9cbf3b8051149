// How a model asks a checkpoint for its tensors. All that is particular to an architecture is said
// here, by the model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/shard.h"

namespace nybble {

// Only a projection is quantized by CheckpointOptions::quantize_nvfp4.
enum class Role : uint8_t {
  projection,
  embedding,
  head,
  gate,    // a few outputs that steer a recurrence
  router,  // unquantized even if a config's list of exclusions lacks it
  tower,   // of a vision tower: as it is stored, and for dummy weights unquantized
};

// Of a stack [experts, parts * N, K]. In all but the first, the parts' rows alternate.
enum class StackLayout : uint8_t {
  consecutive,  // unquantized, with one part after another
  blocks,       // MXFP4 in `tensor`_blocks and `tensor`_scales, or else unquantized and transposed
  scaled,       // NVFP4 or MXFP8 with `tensor`_scale beside it, or else unquantized
};

// Where an expert's matrix lies if the checkpoint stacks them.
struct StackSlice {
  std::string tensor;
  int experts;
  int expert;
  int parts;
  int part;
  StackLayout layout = StackLayout::consecutive;
};

// A small unquantized tensor, such as a norm's weight.
struct SmallTensor {
  std::string name;
  std::vector<int> shape;
  float (*dummy)(float uniform) = nullptr;  // a realistic element, from a draw between 0 and 1
};

// An embedding that stays on the host. It is stored as `module`.weight, or else as
// `module`.shard_0.weight and so on. In FP8 it has one `module`.weight_scale.
struct ShardedTable {
  std::string module;
  int width;
  int64_t dummy_rows;
};

struct TensorElement {
  SmallTensor tensor;
  int index;
};

// A linear layer or an embedding: [size_n, size_k] once unpacked.
struct Matrix {
  std::string module;  // its usual_name, in full
  int size_n = 0;
  int size_k = 0;
  Role role = Role::projection;
  bool has_bias = false;  // The model reads it. Otherwise a bias must be absent or all zeros.
  // The modules that engines fuse with it, itself included. Quantized here, they share a global
  // scale, because vLLM keeps only one for a fused layer.
  std::vector<std::string> fused;
  std::optional<StackSlice> stack;
  std::vector<int64_t> kernel;  // of a convolution, which is stored as [size_n, kernel...]
  bool is_bare = false;         // Its tensor may have the module's own name, without ".weight".
  bool large_dummy = false;     // Dummy values are 1600 times the usual size, and never quantized.
  std::optional<TensorElement> factor;  // It is loaded times this, by way of its global scale.

  // For a drafter, whose rounding changes no output.
  bool narrowed = false;  // 16-bit weights are loaded as NVFP4.
  int leading_n = 0;      // If not 0, only so many outputs are loaded.

  // For one rank of several: the outputs that it loads, one run after another, and the inputs.
  std::vector<Slice> rows;  // empty for all
  std::optional<Slice> columns;

  int loaded_n() const {
    int count = 0;
    for (const Slice& run : rows) count += run.count;
    return count != 0 ? count : leading_n != 0 ? leading_n : size_n;
  }
  int loaded_k() const { return columns ? columns->count : size_k; }
};

}  // namespace nybble
