#include "kernels/cuda/cublas.h"

#include <utility>

#include "kernels/catalog/gpu_geometry.h"
#include "kernels/cuda/tiles/kernels.h"
#include "kernels/gpu/common.h"

namespace nybble::gpu {
namespace {

// A weight shape keeps one kernel, chosen for this many tokens, for every count that it accepts.
// The driver takes device memory when it first loads a kernel, so requests should meet no new one.
constexpr int kTypicalTokens = 4096;

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLASLt cannot {}: {}", action, cublasLtGetStatusString(status));
  }
}

// cuBLAS is column-major, so our rows are its columns.
cublasLtMatrixLayoutOpaque_t describe(cudaDataType type, int rows, int cols, int stride) {
  cublasLtMatrixLayoutOpaque_t layout;
  check_blas(cublasLtMatrixLayoutInit(&layout, type, cols, rows, stride), "describe a matrix");
  return layout;
}

cublasLtMatmulPreferenceOpaque_t preferences(size_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t wishes;
  check_blas(cublasLtMatmulPreferenceInit(&wishes), "start a search");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check_blas(cublasLtMatmulPreferenceSetAttribute(&wishes, name, &value, sizeof value),
               "limit a search");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t{16});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t{16});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t{16});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t{16});
  // No split K: its workspace would grow with the tokens, and its order of sums could vary.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_NONE});
  return wishes;
}

}  // namespace

Cublas::Cublas(const Stream& queue) : queue_(queue) {
  check_blas(cublasLtCreate(&handle_), "start");
}

Cublas::~Cublas() { cublasLtDestroy(handle_); }

void Cublas::multiply(const ProductShape& shape, int tokens, float alpha, const void* weight,
                      const void* x, void* out, Workspace workspace, const BlockScales& scales) {
  cublasLtMatmulDescOpaque_t product;
  check_blas(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describe a product");
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check_blas(cublasLtMatmulDescSetAttribute(&product, name, &value, sizeof value),
               "describe a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  cudaDataType type = shape.operands == Element::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  if (shape.operands == Element::e2m1) {
    type = CUDA_R_4F_E2M1;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.weight);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.x);
  }
  auto a = describe(type, shape.outputs, shape.depth, shape.depth);
  const auto describe_tokens = [&](int tokens) {
    return std::pair{describe(type, tokens, shape.depth, shape.x_stride),
                     describe(shape.output == LinearOutput::bf16 ? CUDA_R_16BF : CUDA_R_32F, tokens,
                              shape.outputs, shape.out_stride)};
  };

  const auto choose_for = [&](int count) {
    auto [b, c] = describe_tokens(count);
    auto wishes = preferences(workspace.bytes);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle_, &product, &a, &b, &c, &c, &wishes, 1, &best,
                                              &found),
               "choose a kernel");
    if (found == 0) fail("cuBLASLt has no kernel for a {} x {} weight", shape.outputs, shape.depth);
    return best.algo;
  };
  if (!algorithms_.contains(shape)) algorithms_.emplace(shape, choose_for(kTypicalTokens));

  auto [b, c] = describe_tokens(tokens);
  cublasLtMatmulAlgo_t algorithm = algorithms_.at(shape);
  cublasLtMatmulHeuristicResult_t needs{};
  if (cublasLtMatmulAlgoCheck(handle_, &product, &a, &b, &c, &c, &algorithm, &needs) !=
          CUBLAS_STATUS_SUCCESS ||
      needs.workspaceSize > workspace.bytes) {
    algorithm = choose_for(tokens);
  }
  const float beta = shape.output == LinearOutput::add_f32 ? 1.0F : 0.0F;
  check_blas(cublasLtMatmul(handle_, &product, &alpha, weight, &a, x, &b, &beta, out, &c, out, &c,
                            &algorithm, workspace.data, workspace.bytes, queue_.stream),
             "multiply");
}

void Cublas::linear(const LinearArgs& args, Workspace workspace, bool fp8) {
  const PackedWeight& weight = *args.weight;
  const WeightDesc& desc = weight.desc;
  const CublasScratch scratch(desc, args.rows, fp8);
  const Workspace library{workspace_at<void>(workspace.data, scratch.library),
                          CublasScratch::kLibraryBytes};
  auto* slab = workspace_at<void>(workspace.data, scratch.slab);
  auto* x8 = workspace_at<uint8_t>(workspace.data, scratch.x8);
  auto* up = workspace_at<Bf16>(workspace.data, scratch.up);
  if (fp8) quantize_input(queue_, args, x8);

  const auto multiply_slab = [&](int part, int first, int count, void* out, int out_stride) {
    const float factor = unpack_rows(queue_, weight, part, first, count, fp8, slab);
    multiply({fp8 ? Element::e4m3 : Element::bf16, args.output, count, desc.cols,
              fp8 ? desc.cols : args.x_stride, out_stride},
             args.rows, fp8 ? factor * weight.input_scale : factor, slab,
             fp8 ? static_cast<const void*>(x8) : args.x, out, library);
  };

  const auto compute = [&](int part, int first, int count, void* out, int out_stride) {
    multiply_slab(part, first, count, out, out_stride);
    if (!desc.gated) return;
    multiply_slab(1, first, count, up, count);
    auto* gate = static_cast<Bf16*>(out);
    swiglu_strided(queue_, {gate, up, gate, args.rows, count, out_stride}, count);
  };

  const size_t element = args.output == LinearOutput::bf16 ? sizeof(Bf16) : sizeof(float);
  const auto copy = [&](void* to, int to_stride, const void* from, int from_stride, int count) {
    check(cudaMemcpy2DAsync(to, element * to_stride, from, element * from_stride, element * count,
                            args.rows, cudaMemcpyDeviceToDevice, queue_.stream),
          "copy a matrix");
  };

  const bool aligned = is_vector_aligned(args.out);
  const int most = aligned ? scratch.slab_rows : CublasScratch::kRealignedCols;
  const int parts = desc.gated ? 1 : static_cast<int>(desc.part_rows.size());
  int column = 0;
  for (int part = 0; part < parts; ++part) {
    for (int first = 0; first < desc.part_rows[part]; first += most) {
      const int count = std::min(most, desc.part_rows[part] - first);
      void* out = workspace_at<void>(args.out, element * column);
      if (aligned) {
        compute(part, first, count, out, args.out_stride);
      } else {
        void* realigned = workspace_at<void>(workspace.data, scratch.realigned);
        copy(realigned, count, out, args.out_stride, count);
        compute(part, first, count, realigned, count);
        copy(out, args.out_stride, realigned, count, count);
      }
      column += count;
    }
  }
}

LibraryProduct Cublas::product() {
  return [this](const LibraryProductArgs& of, Workspace library) {
    const Element operands = of.x_scales != nullptr ? Element::e2m1 : Element::e4m3;
    multiply({operands, LinearOutput::bf16, of.outputs, of.depth, of.depth, of.outputs}, of.tokens,
             1, of.weight, of.x, of.out, library, {of.weight_scales, of.x_scales});
  };
}

}  // namespace nybble::gpu
