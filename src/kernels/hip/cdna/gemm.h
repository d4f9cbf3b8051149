// What the MFMA linear kernels share. Weights are the A operand and tokens the B operand, so a lane
// ends with four neighbouring rows of one token.
#pragma once

#include "kernels/gpu/token_tiles.h"
#include "kernels/hip/cdna/instructions.h"
#include "kernels/hip/weights/codec.h"

namespace nybble::gpu::amd {

// acc += 16 bytes of each lane's weights times 16 of its inputs.
template <bool kFp8 = false>
NYBBLE_DEVICE void multiply_vectors(Floats4& acc, const Words4& weights, const Words4& inputs) {
  NYBBLE_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const Words2 a{{weights[i], weights[i + 1]}};
    const Words2 b{{inputs[i], inputs[i + 1]}};
    kFp8 ? mfma_fp8(acc, a, b) : mfma_bf16(acc, a, b);
  }
}

// Of this lane's rows. `mma_tile` is counted through all experts.
NYBBLE_DEVICE Floats4 lane_global_scales(const Slices& weight, int mma_tile) {
  return load<Floats4>(weight.global_scales() + mma_tile * kMmaRows +
                       thread_index() % kWaveLanes / 16 * 4);
}

// By a whole wave, for 16 tokens and one of an expert's MMA tiles. Padding is dropped.
NYBBLE_DEVICE void write_acc(const EpilogueWriter& writer, int first_token, int mma_tile,
                             const Floats4& acc, const Floats4& global_scales) {
  const int token = first_token + thread_index() % 16;
  const int row = thread_index() % kWaveLanes / 16 * 4;
  float values[4];
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i)
    values[i] = acc[i] * global_scales[i] + writer.bias_of(mma_tile * kMmaRows + row + i);
  if (writer.epilogue.is_gated()) {
    NYBBLE_UNROLL
    for (float& value : values)
      value = gated(writer.epilogue.activation, value, shuffle_xor(value, 32));
  } else {
    NYBBLE_UNROLL
    for (float& value : values) value = ungated(writer.epilogue.activation, value);
  }
  const int outputs = writer.epilogue.is_gated() ? 8 : kMmaRows;
  if (token < writer.tokens && row < outputs) {
    writer.write_columns(token, mma_tile * outputs + row, values,
                         reinterpret_cast<uintptr_t>(writer.out) % sizeof(Words4) == 0);
  }
}

}  // namespace nybble::gpu::amd
