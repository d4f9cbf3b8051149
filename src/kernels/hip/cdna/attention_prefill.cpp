// Attention for prefill.
#include "kernels/hip/cdna/attention_block.h"
#include "kernels/hip/cdna/kernels.h"

namespace nybble::gpu::amd {
namespace {

using namespace prefill;

template <int kDim, Element kType>
struct PrefillKernel {
  using Attention = BlockAttention<kDim, kType>;
  using Tile = typename Attention::Tile;
  using Shared = typename Attention::Shared;
  static constexpr int kThreads = Attention::kThreads;
  static constexpr int kBlocksPerSm = Attention::kBlocksPerSm;

  AttentionArgs args;
  int tiles;  // in the grid

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Work work = find_work<true>(args, tiles);
    pdl_wait();
    if (work.first_query < 0) return;
    Attention attention;
    int positions[kPrefillColumns];
    NYBBLE_UNROLL
    for (int c = 0; c < kPrefillColumns; ++c) {
      const int query = work.first_query + Attention::query_in(c);
      positions[c] = work.position(query);
      Tile::fetch_query(
          query_of(args, work.sequence.first_token + work.token(query), work.head(query)),
          attention.queries[c]);
    }
    const int last = work.context() - 1;
    const int unmasked = work.position(work.first_query + wave_index() * kPrefillColumns * 16) + 1;
    const auto mask = [&](int c, int first, auto& scores) {
      if (first + kKvBlockTokens <= unmasked && first >= args.shape.window_start(last)) return;
      mask_scores(scores, first, args.shape.window_start(positions[c]),
                  max(positions[c], work.least_context - 1));
    };
    attention.attend(args, shared, work.sequence, work.kv_head, work.begin(args.shape), last, mask);
    NYBBLE_UNROLL
    for (int c = 0; c < kPrefillColumns; ++c) {
      write_query<Tile>(args, attention.running[c], Tile::kRestore, work,
                        work.first_query + Attention::query_in(c));
    }
  }
};

}  // namespace

void attention_prefill(const Stream& stream, const AttentionArgs& args, Workspace /*workspace*/) {
  const int tiles = count_tiles(args);
  launch_for_head<PrefillKernel>(stream, {tiles * args.shape.kv_heads}, args.shape, args, tiles);
}

}  // namespace nybble::gpu::amd
