#include "ops/speculation/speculation.h"

#include "ops/norm/norm.h"

namespace nybble::reference {

std::vector<double> draft_input(const DraftInputArgs& args) {
  std::vector<double> out;
  const auto append_normed = [&](const float* matrix, size_t row, const float* weight) {
    const float* x = matrix + row * args.stride;
    out.insert(out.end(), x, x + args.width);
    rms_normalize(std::span(out).last(args.width), weight, args.epsilon);
  };
  for (int row = 0; row < args.num_tokens; ++row) {
    append_normed(args.embedded, row, args.token_weight);
    append_normed(args.hidden, args.gather != nullptr ? args.gather[row] : row, args.final_weight);
    rms_normalize(std::span(out).last(args.width), args.hidden_weight, args.epsilon);
  }
  return out;
}

}  // namespace nybble::reference
