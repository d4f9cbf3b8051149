// Packs a weight into a GPU layout, a chunk of rows at a time: the host gathers the chunk's rows in
// their packed order, the back end copies them to the device, and a kernel rearranges them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/weight.h"
#include "kernels/catalog/gpu_rows.h"
#include "kernels/gpu/platform.h"

namespace nybble::gpu {

// Staged as [rows] global scales, and then values, scales and zeros, each [rows, its pitch].
struct WeightChunk {
  Layout layout;  // that it is bound for
  int first_row;
  int rows;  // whole tiles
  size_t value_pitch;
  size_t scale_pitch;
  size_t zero_pitch;

  NYBBLE_ANYWHERE size_t values_offset() const { return sizeof(float) * rows; }
  NYBBLE_ANYWHERE size_t scales_offset() const { return values_offset() + rows * value_pitch; }
  NYBBLE_ANYWHERE size_t zeros_offset() const { return scales_offset() + rows * scale_pitch; }
  size_t bytes() const { return zeros_offset() + rows * zero_pitch; }
};

// Chunks that cover the weight, none larger than `staging_bytes`.
std::vector<WeightChunk> split_into_chunks(const WeightDesc& desc, Layout layout,
                                           size_t staging_bytes);

void gather_chunk(const HostWeight& weight, const WeightChunk& chunk, uint8_t* host_staging);

// A layout's kernel, which writes a staged chunk to its place in the packed weight.
using PackChunk = void(const Stream& stream, const WeightDesc& desc, const WeightChunk& chunk,
                       const uint8_t* device_staging, void* destination);

}  // namespace nybble::gpu
