// An embedding of each token's last few tokens, by hashing, and the convolution that follows it.
#pragma once

#include "base/host_table.h"
#include "ops/contract.h"
#include "ops/ngram/history.h"

namespace nybble {

inline constexpr int kMaxNgram = 5;

struct NgramShape {
  int longest = 0;     // n-grams have from 2 to so many tokens, at most kMaxNgram
  int heads_each = 0;  // for each of those lengths, the shortest first
  int head_dim = 0;    // heads() * head_dim is a multiple of 8

  NYBBLE_ANYWHERE int heads() const { return (longest - 1) * heads_each; }
  NYBBLE_ANYWHERE int width() const { return heads() * head_dim; }
  // Of NgramEmbedArgs::mailbox: a header, each head's row number, and then the rows.
  static constexpr size_t kHeaderBytes = 32;
  size_t mailbox_bytes(int num_tokens) const {
    return 2 * kHeaderBytes + num_tokens * (heads() * sizeof(int32_t) + width() * sizeof(Bf16));
  }
  std::string key() const {
    return std::to_string(longest - 1) + "x" + std::to_string(heads_each) + "x" +
           std::to_string(head_dim);
  }
  bool operator==(const NgramShape&) const = default;
};

// Each head of a token's output is one row of the table. With t[0] the token itself and t[i] the
// i-th before it, a head for n-grams of n tokens takes row
//   offset + (t[0] * multipliers[0] ^ ... ^ t[n - 1] * multipliers[n - 1]) % size
// Whatever lies before the sequence's start, or before an earlier end token, reads as end_token.
//
// Only the host can read the table, and only the device knows a decode's tokens. So a GPU's kernel
// leaves row numbers in the mailbox, and its stream waits for the host to put the rows beside them.
struct NgramEmbedArgs {
  static constexpr std::string_view kOp = "ngram_embed";
  NgramShape shape;
  Batch batch;
  const Token* tokens;     // [num_tokens]
  Token* history;          // [slot, kHistoryRows], with a reach of longest - 1
  const HostTable* table;  // host pointer
  uint64_t multipliers[kMaxNgram];
  const int32_t* sizes;    // [heads]
  const int32_t* offsets;  // [heads]
  Token end_token;
  std::byte* mailbox;  // scratch, from Backend::allocate_mapped
  Bf16* out;           // [num_tokens, width]
  int stride;

  // For the span's token `index`.
  NYBBLE_ANYWHERE int32_t table_row(const History& past, int index, int head) const {
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0; back < kMaxNgram; ++back) {
      if (back >= 2 + head / shape.heads_each) break;
      const Token* stored = ended ? nullptr : past.row(index - back, tokens, 1, history, 1);
      const Token token = stored != nullptr ? *stored : end_token;
      ended = back > 0 && token == end_token;
      hash ^= static_cast<uint64_t>(token) * multipliers[back];
    }
    return offsets[head] + static_cast<int32_t>(hash % static_cast<uint64_t>(sizes[head]));
  }
};
using NgramEmbedProblem = ShapeProblem<NgramEmbedArgs, NgramShape>;

struct DilatedConvShape {
  static constexpr int kTaps = 4;
  int channels = 0;  // a multiple of 8
  int dilation = 0;  // reach() is at most kMaxReach

  NYBBLE_ANYWHERE int reach() const { return (kTaps - 1) * dilation; }
  std::string key() const { return std::to_string(channels) + "/" + std::to_string(dilation); }
  bool operator==(const DilatedConvShape&) const = default;
};

// out[t] += silu(the sum over i of weight[i] * x[t - (kTaps - 1 - i) * dilation]), by channel.
struct DilatedConvArgs {
  static constexpr std::string_view kOp = "dilated_conv";
  DilatedConvShape shape;
  Batch batch;
  const Bf16* x;
  const float* weight;  // [channels, kTaps]
  Bf16* history;        // [slot, kHistoryRows, channels]
  float* out;
  int stride;  // of x and of out
};
using DilatedConvProblem = ShapeProblem<DilatedConvArgs, DilatedConvShape>;

namespace reference {

// For a whole sequence, as [tokens, heads]. It uses only the hash's part of the arguments.
std::vector<int64_t> ngram_rows(const NgramEmbedArgs& args, std::span<const Token> sequence);
// What is added to `out` for a whole sequence, whose x is [tokens, channels]. A `spread` is the sum
// of the terms' sizes.
std::vector<Sum> dilated_conv(const DilatedConvShape& shape, const float* weight,
                              std::span<const float> x);

}  // namespace reference
}  // namespace nybble
