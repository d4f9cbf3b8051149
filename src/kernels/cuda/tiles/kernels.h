// The kernels that write and read gpu_tiles with no matrix instructions.
#pragma once

#include <functional>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/pack.h"

namespace nybble::gpu {

// The embedding and the fallback linear layers.
std::vector<NamedLauncher> tile_launchers(const Stream& stream);

void pack_chunk(const Stream& stream, const WeightDesc& desc, const WeightChunk& chunk,
                const uint8_t* device_staging, void* destination);

// A row-major matrix. Only E2M1 has block scales, as library_scale_offset() lays them out.
struct LibraryOperand {
  const void* data;
  int stride;
  const uint8_t* block_scales = nullptr;
};

// out [M, N] = alpha * x [M, K] * weight [N, K]^T. N and K are multiples of 16, and every pointer
// is a multiple of 16 bytes.
struct LibraryGemmArgs {
  Element element;  // of both operands
  int size_m;
  int size_n;
  int size_k;
  LibraryOperand x;
  LibraryOperand weight;
  float alpha;
  Epilogue epilogue;  // with no bias or activation
  void* out;
  int out_stride;
};
using LibraryGemm = std::function<void(const LibraryGemmArgs&, Workspace)>;

// One of the kernels linear_cublaslt_*. `stream` must outlive it.
NamedLauncher cublaslt_launcher(const Stream& stream, CublasOperands operands,
                                const LibraryGemm& gemm);

// Rows [first, first + count) of a packed weight. Both are multiples of 16.
struct PackedRows {
  int first;
  int count;
  bool scaled = false;  // FP8 that is unpacked to BF16 takes its row's scale on the way
};

// These write their operand to `out`, with K padded to size_k. The first computes args.norm too.
LibraryOperand quantize_for_library(const Stream& stream, const LinearArgs& args,
                                    CublasOperands operands, int size_k, uint8_t* out,
                                    float* token_scales);
LibraryOperand unpack_for_library(const Stream& stream, const PackedWeight& weight,
                                  CublasOperands operands, int size_k, const PackedRows& rows,
                                  uint8_t* out);

// cuBLASLt keeps block scales in tiles of 128 rows by 4 groups, and pads them with zeros.
NYBBLE_ANYWHERE size_t library_scale_offset(int row, int group, int depth) {
  const size_t tile = static_cast<size_t>(row / 128) * (depth / 64) + group / 4;
  return 512 * tile + 16 * (row % 32) + 4 * (row % 128 / 32) + group % 4;
}

}  // namespace nybble::gpu
