// All that a portable kernel may know of its platform. The build names the header that provides:
//
//   NYBBLE_DEVICE, NYBBLE_UNROLL, NYBBLE_UNROLL_BY(count), kWaveLanes (32 or 64)
//   thread_index(), block_x(), block_y(), block_sync()
//   shuffle(value, lane), shuffle_xor(value, mask)     on 32-bit values, by the whole wave
//   wave_max(word)                                     optional: see NYBBLE_HAS_WAVE_MAX
//   compute_now(word)                                  optional: keeps the compiler from computing
//                                                      it later, after a wait
//   shared_add(address, value)                         atomic; returns the old value
//   add_in_place(address, value)                       *address += value, without awaiting the load
//   prefetch(address)                                  may bring its 128 bytes to L2
//   fence_system()                                     orders this thread's loads and stores, as
//                                                      other GPUs and the host see them
//   pdl_wait()                                         see below
//   pinned_wait()                                      optional: pdl_wait(), but the assembler
//                                                      cannot move earlier arithmetic to after
//                                                      the wait
//   pack_bf16x2(low, high), multiply_bf16x2(a, b)      the product honours subnormals
//   pack_e4m3x2(low, high)                             saturating
//   join_halves<half>(a, b)                            that half of a, then the same half of b
//   permute_bytes(a, b, picks)                         each nibble picks one of a's and b's bytes
//   sign_extend_bytes<half>(word)                      two bytes to two 16-bit integers
//   fast_exp2(x), fast_divide(a, b), inverse_sqrt(x), count_ones(bits)
//   Stream, launch(stream, grid, kernel)
//   call_on_host(stream, function, data)               in the stream's order, on a thread of the
//                                                      driver's; it must not call the driver
//
// A kernel is a struct of its arguments with kThreads, a type Shared for its shared memory, and
// `void operator()(Shared&) const`. It may add kBlocksPerSm, to bound its registers,
// and kSpreads, to have an SM for each block where there are enough.
// NVIDIA's launch takes a count of further bytes, which follow Shared, and there a kernel may bound
// its registers by kMaxRegisters instead, and have fewer `threads` than kThreads.
//
// With programmatic dependent launch (PDL), a kernel may start while earlier ones still run. Until
// it calls pdl_wait(), which at least one block must, it touches only what no kernel of the same
// step writes before it: it may read weights and the batch's description, and update its own
// recurrent state. It lets the next kernel start at once, unless it declares kReleasesLate. Then,
// on NVIDIA GPUs, it calls pdl_release() after its wait, and the next may read what came before
// them both. Stream::released_late tells the next one's launcher so.
#pragma once

#include <cstddef>
#include <cstdint>

namespace nybble::gpu {

struct Grid {
  int x = 1;
  int y = 1;
};

struct NoShared {};

}  // namespace nybble::gpu

#include NYBBLE_GPU_PLATFORM
