// The n-gram embedding and its convolution.
//
// Blocks take tiles of a span's tokens. Only the first tile reads the history, so it also writes
// it.
#include "kernels/gpu/common.h"
#include "kernels/gpu/kernels.h"

namespace nybble::gpu {
namespace {

// A grid's y is the span, and its x counts tiles.
struct HistoryTile {
  static constexpr int kTokens = kMaxReach;

  History past;
  int first;
  int end;

  NYBBLE_DEVICE HistoryTile(const Batch& batch, int tile)
      : past(History::of(batch, block_y())),
        first(tile * kTokens),
        end(min(first + kTokens, past.span.query_len)) {}
  static int count(const Batch& batch) { return ceil_div(batch.max_query_len, kTokens); }
};

// The device writes it, so a captured graph needs nothing but the mailbox's address.
struct RowRequest {
  const HostTable* table;
  const int32_t* rows;
  Bf16* answer;
  int count;
};
static_assert(sizeof(RowRequest) <= NgramShape::kHeaderBytes);

void answer_request(void* mailbox) {
  const auto& request = *static_cast<const RowRequest*>(mailbox);
  request.table->gather({request.rows, static_cast<size_t>(request.count)}, request.answer);
}

struct HashKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  NgramEmbedArgs args;
  RowRequest request;
  int32_t* rows;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const HistoryTile tile(args.batch, block_x());
    const History& past = tile.past;
    const int heads = args.shape.heads();
    pdl_wait();
    if (block_x() + block_y() + thread_index() == 0) store(args.mailbox, request);
    int32_t* own = row_of(rows, past.span.first_token - args.batch.first_token, heads);
    for (int at = tile.first * heads + thread_index(); at < tile.end * heads; at += kThreads)
      own[at] = args.table_row(past, at / heads, at % heads);
    block_sync();
    const int kept = past.first_kept(args.shape.longest - 1) + thread_index();
    if (block_x() == 0 && kept < past.span.query_len)
      args.history[past.ring_row(kept)] = args.tokens[past.span.first_token + kept];
  }
};

// block_x() is the token.
struct CollectRowsKernel {
  static constexpr int kThreads = 256;
  using Shared = NoShared;

  const Bf16* answer;
  Bf16* out;
  int width;
  int stride;

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const int column = (block_y() * kThreads + thread_index()) * 8;
    pdl_wait();
    if (column >= width) return;
    store(row_of(out, block_x(), stride) + column,
          load<Words4>(row_of(answer, block_x(), width) + column));
  }
};

// A thread has 8 channels. block_x() counts the tiles, and within each its parts of a row.
struct DilatedConvKernel {
  static constexpr int kThreads = 128;
  static constexpr int kTaps = DilatedConvShape::kTaps;
  using Shared = NoShared;

  DilatedConvArgs args;
  int parts;

  NYBBLE_DEVICE void convolve(const History& past, int index, int channel,
                              const Floats4 (&weights)[8]) const {
    float sums[8] = {};
    NYBBLE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Bf16* row = past.row(index - (kTaps - 1 - tap) * args.shape.dilation, args.x,
                                 args.stride, args.history, args.shape.channels);
      const Words4 x = row != nullptr ? load<Words4>(row + channel) : Words4{};
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += weights[i][tap] * bf16_at(x, i);
    }
    float* out = row_of(args.out, past.span.first_token + index, args.stride) + channel;
    NYBBLE_UNROLL
    for (int first = 0; first < 8; first += 4) {
      auto quad = load<Floats4>(out + first);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) quad[i] += silu(sums[first + i]);
      store(out + first, quad);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    const HistoryTile tile(args.batch, block_x() / parts);
    const History& past = tile.past;
    const int channel = (block_x() % parts * kThreads + thread_index()) * 8;
    pdl_wait();
    if (channel >= args.shape.channels || tile.first >= tile.end) return;
    Floats4 weights[8];
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) weights[i] = load<Floats4>(args.weight + (channel + i) * kTaps);
    for (int index = tile.first; index < tile.end; ++index) convolve(past, index, channel, weights);
    if (tile.first != 0) return;
    for (int index = past.first_kept(args.shape.reach()); index < past.span.query_len; ++index) {
      store(row_of(args.history, past.ring_row(index), args.shape.channels) + channel,
            load<Words4>(row_of(args.x, past.span.first_token + index, args.stride) + channel));
    }
  }
};

}  // namespace

void ngram_embed(const Stream& stream, const NgramEmbedArgs& args, Workspace /*workspace*/) {
  constexpr size_t kHeader = NgramShape::kHeaderBytes;
  const Batch& batch = args.batch;
  const int count = batch.num_tokens * args.shape.heads();
  const int width = args.shape.width();
  auto* rows = workspace_at<int32_t>(args.mailbox, kHeader);
  auto* answer =
      workspace_at<Bf16>(args.mailbox, kHeader + round_up(count * sizeof(int32_t), kHeader));
  launch(stream, {HistoryTile::count(batch), batch.count},
         HashKernel{args, {args.table, rows, answer, count}, rows});
  call_on_host(stream, answer_request, args.mailbox);
  launch(stream, {batch.num_tokens, ceil_div(width, 8 * CollectRowsKernel::kThreads)},
         CollectRowsKernel{answer, row_of(args.out, batch.first_token, args.stride), width,
                           args.stride});
}

void dilated_conv(const Stream& stream, const DilatedConvArgs& args, Workspace /*workspace*/) {
  const int parts = ceil_div(args.shape.channels, 8 * DilatedConvKernel::kThreads);
  launch(stream, {HistoryTile::count(args.batch) * parts, args.batch.count},
         DilatedConvKernel{args, parts});
}

}  // namespace nybble::gpu
