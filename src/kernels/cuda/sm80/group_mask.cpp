#include "kernels/cuda/sm80/group_mask.h"

namespace nybble::gpu::prefill {
namespace {

// block_x() is the token.
struct GroupMaskKernel {
  static constexpr int kThreads = 128;
  struct Shared {
    uint32_t blocks[MaskedPrefill::kWgmmaContext / kKvBlockTokens];
  };

  SparseAttentionArgs args;
  uint16_t* out;

  NYBBLE_DEVICE void operator()(Shared& shared) const {
    const Batch& batch = args.dense.batch;
    const auto [span, index] = find_tile(batch, block_x(), 1);
    const SeenTokens seen = args.seen(span, index);
    const int blocks = ceil_div(span.context_len + span.query_len, kKvBlockTokens);
    for (int block = thread_index(); block < blocks; block += kThreads) shared.blocks[block] = 0;
    block_sync();
    pdl_wait();
    for (int i = thread_index() * kIndexGroup; i < seen.count(); i += kThreads * kIndexGroup) {
      const int position = seen[i];
      shared_add(&shared.blocks[position / kKvBlockTokens],
                 1U << position % kKvBlockTokens / kIndexGroup);
    }
    block_sync();
    for (int block = thread_index(); block < blocks; block += kThreads)
      out[block * batch.num_tokens + block_x()] = static_cast<uint16_t>(shared.blocks[block]);
  }
};

}  // namespace

GroupMask write_group_mask(const Stream& stream, const SparseAttentionArgs& args,
                           Workspace& workspace) {
  const Batch& batch = args.dense.batch;
  workspace.bytes =
      (workspace.bytes - MaskedPrefill::mask_bytes(batch.num_tokens, batch.max_context)) / 256 *
      256;
  auto* seen = workspace_at<uint16_t>(workspace.data, workspace.bytes);
  launch(stream, {batch.num_tokens}, GroupMaskKernel{args, seen});
  return {{}, seen, batch.num_tokens, batch.first_token};
}

}  // namespace nybble::gpu::prefill
