// The input of an MTP layer, which costs little beside one token of a linear layer.
#include <cmath>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

void join_row(const DraftInputArgs& args, size_t row) {
  const float* embedded = args.embedded + row * args.stride;
  const float* hidden =
      args.hidden + (args.gather != nullptr ? args.gather[row] : row) * args.stride;
  const auto inverse_rms = [&](double squares) {
    return 1 / std::sqrt(squares / args.width + args.epsilon);
  };
  double squares[3] = {};
  for (int i = 0; i < args.width; ++i) {
    const double weighted = double{hidden[i]} * args.final_weight[i];
    squares[0] += double{embedded[i]} * embedded[i];
    squares[1] += double{hidden[i]} * hidden[i];
    squares[2] += weighted * weighted;
  }
  const double final_scale = inverse_rms(squares[1]);
  const auto token_scale = static_cast<float>(inverse_rms(squares[0]));
  const auto hidden_scale =
      static_cast<float>(final_scale * inverse_rms(squares[2] * final_scale * final_scale));
  Bf16* out = args.out + row * args.out_stride;
  for (int i = 0; i < args.width; ++i) {
    out[i] = to_bf16(embedded[i] * token_scale * args.token_weight[i]);
    out[args.width + i] =
        to_bf16(hidden[i] * args.final_weight[i] * hidden_scale * args.hidden_weight[i]);
  }
}

}  // namespace

void draft_input(const DraftInputArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run(args.num_tokens, [&](int row) { join_row(args, row); });
}

}  // namespace nybble::cpu
