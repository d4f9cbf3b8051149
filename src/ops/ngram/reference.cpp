#include <algorithm>

#include "ops/ngram/ngram.h"

namespace nybble::reference {

std::vector<int64_t> ngram_rows(const NgramEmbedArgs& args, std::span<const Token> sequence) {
  std::vector<int64_t> rows;
  std::vector<Token> before(kMaxNgram, args.end_token);  // the nearest first
  for (const Token token : sequence) {
    uint64_t hash = token * args.multipliers[0];
    for (int head = 0; head < args.shape.heads(); ++head) {
      const int back = head / args.shape.heads_each;
      if (head % args.shape.heads_each == 0) hash ^= before[back] * args.multipliers[back + 1];
      rows.push_back(args.offsets[head] + static_cast<int64_t>(hash % args.sizes[head]));
    }
    before.pop_back();
    before.insert(before.begin(), token);
    if (token == args.end_token) std::ranges::fill(before, token);
  }
  return rows;
}

std::vector<Sum> dilated_conv(const DilatedConvShape& shape, const float* weight,
                              std::span<const float> x) {
  std::vector<Sum> out(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    for (int tap = 0; tap < shape.kTaps; ++tap) {
      const size_t back = size_t{1} * (shape.kTaps - 1 - tap) * shape.dilation * shape.channels;
      if (back > i) continue;
      const double term = double{weight[i % shape.channels * shape.kTaps + tap]} * x[i - back];
      out[i].value += term;
      out[i].spread += std::abs(term);
    }
    out[i].value = silu(out[i].value);
  }
  return out;
}

}  // namespace nybble::reference
