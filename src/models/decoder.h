// A decoder-only language model: an embedding, pre-norm blocks, a final norm and a head.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "models/layers.h"
#include "models/mixture.h"

namespace nybble {

using MixerLayer = std::variant<Attention, GatedDeltaNet>;
using MlpLayer = std::variant<Mlp, Mixture>;

class Decoder {
 public:
  // Describes the mixer of a layer, given the layer's index, its prefix, "model.layers.3.", and the
  // norm of its input.
  using MakeMixer =
      std::function<MixerLayer(int layer, const std::string& prefix, const RmsNorm& norm)>;

  enum class Blocks : uint8_t {
    all,
    distinct,  // only those with an operation that no earlier block has: enough for a warm-up
  };

  Decoder(Blueprint& blueprint, NormScale norm_scale, const MakeMixer& make_mixer);

  // Leaves each row's hidden state in the residual, and updates the cache and the state.
  void forward(const ResidentModel& model, const Step& step, Blocks blocks = Blocks::all) const;
  // For rows gather[0, rows) of the last forward pass.
  void compute_logits(const ResidentModel& model, const int32_t* gather, int rows, float* logits,
                      int stride) const;
  void sample(const ResidentModel& model, const SampleArgs& args) const;

  // Needed before a step may verify up to that many drafts for a sequence, and for the next two.
  void describe_verification(Blueprint& blueprint, int drafts);
  void accept(const ResidentModel& model, const AcceptArgs& args) const;
  // Applies the kept rows of sequences that have no new ones to their recurrent state.
  void settle(const ResidentModel& model, const VerifiedSpan* sequences, int count) const;

  // The parts that a drafter shares. The head reads Buffer::normed.
  void embed(const ResidentModel& model, const Step& step, float* out) const;
  const RmsNorm& final_norm() const { return final_norm_; }
  void apply_head(const ResidentModel& model, int rows, float* logits, int stride) const;

 private:
  struct Matrix {
    OpId operation;
    MatrixId id;
  };
  struct Block {
    RmsNorm input_norm;
    MixerLayer mixer;
    RmsNorm mlp_norm;
    MlpLayer mlp;
    bool distinct = false;
  };
  static Matrix add_table(Blueprint& blueprint, const ModulePath& path, bool head);
  static std::vector<Block> add_blocks(Blueprint& blueprint, NormScale norm_scale,
                                       const MakeMixer& make_mixer);
  static Matrix add_head(Blueprint& blueprint, const Matrix& embedding);

  int stride_;
  Matrix embedding_;
  std::vector<Block> blocks_;
  RmsNorm final_norm_;
  Matrix head_;
  MatrixInput head_input_;
  OpId sample_;
  OpId accept_{};
};

// Each family has a file of its own.
Decoder describe_llama(Blueprint& blueprint);
Decoder describe_qwen3(Blueprint& blueprint);
Decoder describe_qwen3_5(Blueprint& blueprint);

// The model of the blueprint's checkpoint. Reads no weight.
Decoder describe_model(Blueprint& blueprint);

}  // namespace nybble
