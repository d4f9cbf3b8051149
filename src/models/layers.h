// The layers that the families share. Constructing one describes it; `forward` launches it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/step.h"
#include "models/blueprint.h"
#include "models/resident.h"

namespace nybble {

// Where a module lies: `parent` + `name` is its name in the checkpoint, and `name` alone, which
// leaves out the layer's number, is its name in a plan.
struct ModulePath {
  std::string parent;  // "model.layers.3."
  std::string name;    // "self_attn"

  std::string full() const { return parent + name; }
  ModulePath operator/(const std::string& child) const { return {parent, name + "." + child}; }
};

// How a checkpoint stores the weight of an RMS norm.
enum class NormScale : uint8_t { plain, one_plus };

VectorId add_norm_weight(Blueprint& blueprint, const ModulePath& path, int size, NormScale scale);

// Buffer::normed = the norm of Buffer::residual.
class RmsNorm {
 public:
  RmsNorm(Blueprint& blueprint, const ModulePath& path, NormScale scale,
          TokenScope scope = TokenScope::step);
  // `gather` lists the rows of the residual to take, or is null.
  void forward(const ResidentModel& model, int rows, const int32_t* gather = nullptr) const;
  NormArgs args(const ResidentModel& model, int rows, const int32_t* gather = nullptr) const;
  VectorId weight() const { return weight_; }

 private:
  int cols_;
  int stride_;
  float epsilon_;
  OpId operation_;
  VectorId weight_;
};

// What a matrix takes as its input: a buffer as it is, or through the matrix's InputMap.
class MatrixInput {
 public:
  MatrixInput(Blueprint& blueprint, const std::string& matrix_name, Buffer buffer,
              std::optional<InputMap> map, TokenScope scope = TokenScope::step);
  // The result has the buffer's stride, and lasts until the next matrix asks for its input.
  const Bf16* forward(const ResidentModel& model, int rows) const;
  bool is_mapped() const { return mapping_.has_value(); }

 private:
  struct Mapping {
    OpId operation;
    VectorId sources;
    VectorId factors;
    int cols;
    int stride;
  };
  Buffer buffer_;
  std::optional<Mapping> mapping_;
};

struct ProjectionPart {
  std::string name;  // "q_proj"
  int rows;
};

// Linear layers that read one input and write adjacent columns. Neighbours of equal format and
// InputMap run as one matrix.
class Projection {
 public:
  struct Spec {
    std::vector<ProjectionPart> parts;
    Buffer input;
    int cols;
    Buffer output;       // Buffer::residual is added to
    bool gated = false;  // two such neighbours, joined as silu(first) * second
  };
  Projection(Blueprint& blueprint, const ModulePath& owner, const Spec& spec);
  // With `norm`, its input is yet to be written, by that. `next` runs after it, in the same launch
  // if their kernel can: it reads the same input, or else is the only reader of this output.
  void forward(const ResidentModel& model, int rows, const RmsNorm* norm = nullptr,
               const Projection* next = nullptr) const;

  Fusions fusions(const ResidentModel& model, int rows) const;
  void link(Blueprint& blueprint, std::optional<int> Operation::*field,
            const Projection& other) const;
  int input_stride() const { return in_stride_; }
  int stride() const { return out_stride_; }

 private:
  struct Piece {
    MatrixInput input;
    OpId operation;
    MatrixId matrix;
    int first_column;
  };
  LinearArgs args(const ResidentModel& model, int rows, const Piece& piece) const;

  Buffer output_;
  int in_stride_;
  int out_stride_;
  std::vector<Piece> pieces_;
};

// The layers below take `norm` of Buffer::residual, and add their result to that buffer.

class Mlp {
 public:
  Mlp(Blueprint& blueprint, const ModulePath& path);
  void forward(const ResidentModel& model, int rows, const RmsNorm& norm) const;

 private:
  int width_;
  std::vector<Projection> gate_and_up_;  // one if they are fused
  std::optional<OpId> swiglu_;           // if they are not
  std::optional<Projection> down_;
};

class Attention {
 public:
  // `norm` is the one that `forward` will be given. `frequencies` comes from add_rope_frequencies.
  // `head_norm` is set if queries and keys have norms.
  Attention(Blueprint& blueprint, const ModulePath& path, const RmsNorm& norm, VectorId frequencies,
            std::optional<NormScale> head_norm);
  void forward(const ResidentModel& model, const Step& step, const RmsNorm& norm) const;

  // Its two halves.
  void write_cache(const ResidentModel& model, const Step& step, const RmsNorm& norm) const;
  void attend(const ResidentModel& model, const Step& step) const;

 private:
  AttentionShape shape_;
  float epsilon_;
  VectorId frequencies_;
  Projection qkv_;
  OpId rope_cache_;
  OpId attention_;
  Projection out_;
  CacheId cache_{};
  std::optional<VectorId> query_norm_;
  std::optional<VectorId> key_norm_;
};

class GatedDeltaNet {
 public:
  GatedDeltaNet(Blueprint& blueprint, const ModulePath& path);
  void forward(const ResidentModel& model, const Step& step, const RmsNorm& norm) const;

  // Needed before a step may verify drafts.
  void describe_verification(Blueprint& blueprint);
  // The delta rule alone, which for sequences with no rows only applies what they have kept.
  void verify(const ResidentModel& model, const VerifiedSpan* sequences, int count) const;

 private:
  struct Verification {
    OpId operation;
    LogId inputs;
    LogId updates;
  };
  GatedDeltaArgs args(const ResidentModel& model, const Batch& batch) const;

  std::string name_;
  DeltaShape shape_;
  float epsilon_;
  Projection ab_;
  Projection qkvz_;
  OpId delta_rule_;
  Projection out_;
  VectorId conv_weight_;
  VectorId decay_rate_;
  VectorId dt_bias_;
  VectorId norm_weight_;
  StateId conv_state_;
  StateId state_;
  Verification verification_{};
};

std::vector<float> rope_frequencies(const ModelConfig& config);
VectorId add_rope_frequencies(Blueprint& blueprint);

}  // namespace nybble
