// Qwen3.5's multi-token prediction layer. From the hidden state at one position and the token at
// the next, it predicts the token after that. It shares the decoder's embedding and head, and has a
// KV cache of its own in the same pages.
#pragma once

#include "models/decoder.h"

namespace nybble {

class Mtp {
 public:
  // The checkpoint has one, and comes from with_draft_weights.
  explicit Mtp(Blueprint& blueprint);

  // All that rows need unless a draft is to follow them. step.tokens are the ones after the rows'
  // own. The decoder has left the hidden states in the residual, or else this layer has, in
  // `own_rows`.
  void write_cache(const ResidentModel& model, const Decoder& decoder, const Step& step,
                   const int32_t* own_rows = nullptr) const;
  // The rest of the layer, right after that.
  void complete(const ResidentModel& model, const Step& step) const;
  // For rows gather[0, rows) of the last pass. `vocab` is draft_vocab() or the decoder's.
  void compute_logits(const ResidentModel& model, const Decoder& decoder, const int32_t* gather,
                      int rows, int vocab, float* logits, int stride) const;
  void advance(const ResidentModel& model, const AdvanceArgs& args) const {
    model.run(advance_, args.count, args);
  }

  int draft_vocab() const { return draft_vocab_; }

 private:
  // A matrix that overwrites its FP32 output.
  struct Linear {
    Linear(Blueprint& blueprint, const ModulePath& path, Buffer from, int rows, int cols,
           TokenScope scope);
    void forward(const ResidentModel& model, int rows, float* out, int out_stride) const;

    int stride;
    OpId operation;
    MatrixId matrix;
    MatrixInput input;
  };

  int hidden_;
  int stride_;
  int draft_vocab_;
  OpId input_;
  VectorId token_norm_;
  VectorId hidden_norm_;
  Linear fc_;
  RmsNorm input_norm_;
  Attention attention_;
  RmsNorm mlp_norm_;
  MlpLayer mlp_;
  RmsNorm final_norm_;
  Linear short_head_;
  OpId advance_;
};

}  // namespace nybble
