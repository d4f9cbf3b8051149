// Linear layers through cuBLASLt, for long prompts. The input is quantized once. Then the weight is
// unpacked and multiplied a chunk at a time, so that it never has a second copy.
#include "kernels/cuda/tiles/codec.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/epilogue.h"

namespace nybble::gpu {
namespace {

// Scales a chunk's staged results and applies the epilogue. A thread per token and eight outputs.
struct EpilogueKernel {
  static constexpr int kThreads = 128;
  using Shared = NoShared;

  Tiles weight;
  PackedRows rows;
  const void* staged;  // [num_tokens, rows.count]
  bool staged_f32;
  const float* token_scales;  // or null
  EpilogueWriter writer;
  bool aligned;

  NYBBLE_DEVICE void fetch(int column, float (&values)[8]) const {
    if (staged_f32) {
      const float* first =
          row_of(static_cast<const float*>(staged), block_x(), rows.count) + column;
      const Floats4 halves[2] = {load<Floats4>(first), load<Floats4>(first + 4)};
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = halves[i / 4][i % 4];
    } else {
      const auto pairs =
          load<Words4>(row_of(static_cast<const Bf16*>(staged), block_x(), rows.count) + column);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = bf16_at(pairs, i);
    }
    const int row = rows.first + column;
    const Floats4 scales[2] = {load<Floats4>(weight.global_scales() + row),
                               load<Floats4>(weight.global_scales() + row + 4)};
    const float token_scale = token_scales != nullptr ? token_scales[block_x()] : 1;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      values[i] = values[i] * scales[i / 4][i % 4] * token_scale + writer.bias_of(row + i);
    }
  }

  NYBBLE_DEVICE void operator()(Shared& /*shared*/) const {
    pdl_wait();
    const bool swiglu = writer.epilogue.is_gated();
    const int column = (block_y() * kThreads + thread_index()) * (swiglu ? 16 : 8);
    if (column >= rows.count) return;
    float values[8];
    fetch(column, values);
    if (swiglu) {
      float ups[8];
      fetch(column + 8, ups);
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = gated(writer.epilogue.activation, values[i], ups[i]);
    } else {
      NYBBLE_UNROLL
      for (float& value : values) value = ungated(writer.epilogue.activation, value);
    }
    writer.write_columns(block_x(), (rows.first + column) / (swiglu ? 2 : 1), values, aligned);
  }
};

void linear_cublaslt(const Stream& stream, const LinearArgs& args, Workspace workspace,
                     CublasOperands operands, const LibraryGemm& gemm) {
  const PackedWeight& weight = *args.weight;
  const WeightDesc& desc = weight.desc;
  const Epilogue& epilogue = args.epilogue;
  const CublasScratch scratch(desc, epilogue, args.num_tokens, operands);
  const auto at = [&](size_t offset) { return workspace_at<uint8_t>(workspace.data, offset); };
  auto* token_scales =
      scratch.always_stages ? workspace_at<float>(workspace.data, scratch.token_scales) : nullptr;
  const LibraryOperand x =
      quantize_for_library(stream, args, operands, scratch.size_k, at(scratch.x), token_scales);

  const auto multiply = [&](const PackedRows& rows, float alpha, const Epilogue& library_epilogue,
                            void* out, int out_stride) {
    constexpr Element kElements[] = {Element::bf16, Element::e4m3, Element::e4m3, Element::e2m1};
    gemm({.element = kElements[static_cast<int>(operands)],
          .size_m = args.num_tokens,
          .size_n = rows.count,
          .size_k = scratch.size_k,
          .x = x,
          .weight = unpack_for_library(stream, weight, operands, scratch.size_k, rows,
                                       at(scratch.weight)),
          .alpha = operands == CublasOperands::fp8 ? alpha * weight.input_scale : alpha,
          .epilogue = library_epilogue,
          .out = out,
          .out_stride = out_stride},
         {workspace.data, CublasScratch::kLibraryBytes});
  };

  const bool aligned = is_vector_aligned(args.out);
  if (scratch.always_stages || epilogue.bias || epilogue.activation != Activation::none ||
      !aligned) {
    for (int first = 0; first < scratch.packed_rows; first += scratch.staged_rows) {
      const PackedRows rows{first, std::min(scratch.staged_rows, scratch.packed_rows - first)};
      multiply(rows, 1, scratch.stages_f32 ? kF32Output : kBf16Output, at(scratch.staging),
               rows.count);
      const int threads = rows.count / (epilogue.is_gated() ? 16 : 8);
      launch(stream, {args.num_tokens, ceil_div(threads, EpilogueKernel::kThreads)},
             EpilogueKernel{Tiles(weight), rows, at(scratch.staging), scratch.stages_f32,
                            token_scales, EpilogueWriter::of(args), aligned});
    }
    return;
  }

  // The library writes the output itself. It applies one scale, so no chunk spans two parts.
  const bool row_scales = has_row_scales(desc.format);
  int first = 0;
  for (size_t part = 0; part < desc.part_sizes.size(); ++part) {
    const float alpha =
        row_scales ? 1 : weight.global_scales[part] * dequant_factor(tile_code(desc.format));
    for (const int end = first + desc.part_sizes[part]; first < end;) {
      const PackedRows rows{first, std::min(scratch.chunk_rows, end - first), row_scales};
      multiply(rows, alpha, epilogue,
               workspace_at<void>(args.out, epilogue.element_bytes() * first), args.out_stride);
      first += rows.count;
    }
  }
}

}  // namespace

NamedLauncher cublaslt_launcher(const Stream& stream, CublasOperands operands,
                                const LibraryGemm& gemm) {
  constexpr std::string_view kNames[] = {"linear_cublaslt_bf16", "linear_cublaslt_fp8",
                                         "linear_cublaslt_requantized", "linear_cublaslt_fp4"};
  return {kNames[static_cast<int>(operands)],
          [&stream, operands, gemm](const OpArgs& args, Workspace workspace) {
            linear_cublaslt(stream, std::get<LinearArgs>(args), workspace, operands, gemm);
          }};
}

}  // namespace nybble::gpu
