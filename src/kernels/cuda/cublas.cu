#include "kernels/cuda/cublas.h"

#include <utility>

#include "kernels/catalog/gpu_geometry.h"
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

Cublas::Cublas(const Stream& stream) : stream_(stream) {
  check_blas(cublasLtCreate(&handle_), "start");
}

Cublas::~Cublas() { cublasLtDestroy(handle_); }

void Cublas::gemm(const LibraryGemmArgs& args, Workspace workspace) {
  cublasLtMatmulDescOpaque_t gemm_desc;
  check_blas(cublasLtMatmulDescInit(&gemm_desc, CUBLAS_COMPUTE_32F, CUDA_R_32F),
             "describe a product");
  const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
    check_blas(cublasLtMatmulDescSetAttribute(&gemm_desc, name, &value, sizeof value),
               "describe a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  cudaDataType type = args.element == Element::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  if (args.element == Element::e2m1) {
    type = CUDA_R_4F_E2M1;
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, args.weight.block_scales);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, args.x.block_scales);
  }
  auto a = describe(type, args.size_n, args.size_k, args.weight.stride);
  const auto describe_tokens = [&](int tokens) {
    return std::pair{describe(type, tokens, args.size_k, args.x.stride),
                     describe(args.epilogue.is_f32() ? CUDA_R_32F : CUDA_R_16BF, tokens,
                              args.size_n, args.out_stride)};
  };

  const auto choose_for = [&](int count) {
    auto [b, c] = describe_tokens(count);
    auto wishes = preferences(workspace.bytes);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle_, &gemm_desc, &a, &b, &c, &c, &wishes, 1,
                                              &best, &found),
               "choose a kernel");
    if (found == 0) fail("cuBLASLt has no kernel for a {} x {} weight", args.size_n, args.size_k);
    return best.algo;
  };
  const std::array shape{static_cast<int>(args.element),
                         args.epilogue.is_f32() + args.epilogue.accumulate,
                         args.size_n,
                         args.size_k,
                         args.x.stride,
                         args.out_stride};
  if (!algorithms_.contains(shape)) algorithms_.emplace(shape, choose_for(kTypicalTokens));

  auto [b, c] = describe_tokens(args.size_m);
  cublasLtMatmulAlgo_t algorithm = algorithms_.at(shape);
  cublasLtMatmulHeuristicResult_t needs{};
  if (cublasLtMatmulAlgoCheck(handle_, &gemm_desc, &a, &b, &c, &c, &algorithm, &needs) !=
          CUBLAS_STATUS_SUCCESS ||
      needs.workspaceSize > workspace.bytes) {
    algorithm = choose_for(args.size_m);
  }
  const float beta = args.epilogue.accumulate ? 1.0F : 0.0F;
  check_blas(cublasLtMatmul(handle_, &gemm_desc, &args.alpha, args.weight.data, &a, args.x.data, &b,
                            &beta, args.out, &c, args.out, &c, &algorithm, workspace.data,
                            workspace.bytes, stream_.handle),
             "multiply");
}

}  // namespace nybble::gpu
