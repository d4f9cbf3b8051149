#include "backends/cuda/cublas.h"

#include "backends/gpu/kernels.h"
#include "backends/gpu/tile_codec.h"
#include "catalog/gpu_geometry.h"

namespace nybble::gpu {
namespace {

constexpr size_t kMostRememberedShapes = 4096;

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
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t{16});
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t{16});
  // A split K must be added up in FP32, not in the output's type.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  return wishes;
}

}  // namespace

Cublas::Cublas(const Queue& queue) : queue_(queue) {
  check_blas(cublasLtCreate(&handle_), "start");
}

Cublas::~Cublas() { cublasLtDestroy(handle_); }

void Cublas::multiply(const ProductShape& shape, float alpha, const void* weight, const void* x,
                      void* out, Workspace workspace) {
  cublasLtMatmulDescOpaque_t product;
  check_blas(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check_blas(cublasLtMatmulDescSetAttribute(&product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                            sizeof transposed),
             "describe a product");
  const cudaDataType type = shape.fp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  auto a = describe(type, shape.outputs, shape.depth, shape.depth);
  auto b = describe(type, shape.tokens, shape.depth, shape.x_stride);
  auto c = describe(shape.output == LinearOutput::bf16 ? CUDA_R_16BF : CUDA_R_32F, shape.tokens,
                    shape.outputs, shape.out_stride);

  auto known = algorithms_.find(shape);
  if (known == algorithms_.end()) {
    auto wishes = preferences(workspace.bytes);
    cublasLtMatmulHeuristicResult_t best{};
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle_, &product, &a, &b, &c, &c, &wishes, 1, &best,
                                              &found),
               "choose a kernel");
    if (found == 0) {
      fail("cuBLASLt has no kernel for {} x {} x {}", shape.tokens, shape.outputs, shape.depth);
    }
    if (algorithms_.size() == kMostRememberedShapes) algorithms_.clear();
    known = algorithms_.emplace(shape, best.algo).first;
  }

  const float beta = shape.output == LinearOutput::add_f32 ? 1.0F : 0.0F;
  check_blas(cublasLtMatmul(handle_, &product, &alpha, weight, &a, x, &b, &beta, out, &c, out, &c,
                            &known->second, workspace.data, workspace.bytes, queue_.stream),
             "multiply");
}

void Cublas::linear(const LinearArgs& args, Workspace workspace, bool fp8) {
  // Only an unfused part that follows one of odd width starts off cuBLASLt's alignment.
  if (!is_vector_aligned(args.out)) return linear_plain(queue_, args, workspace);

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
    unpack_rows(queue_, weight, part, first, count, fp8, slab);
    const float factor = fp8 ? weight.input_scale : decoded_factor(desc.format.element);
    multiply({fp8, args.output, args.rows, count, desc.cols, fp8 ? desc.cols : args.x_stride,
              out_stride},
             weight.multipliers[part] * factor, slab, fp8 ? static_cast<const void*>(x8) : args.x,
             out, library);
  };

  const size_t out_bytes = args.output == LinearOutput::bf16 ? sizeof(Bf16) : sizeof(float);
  const size_t parts = desc.gated ? 1 : desc.part_rows.size();
  int column = 0;
  for (size_t part = 0; part < parts; ++part) {
    for (int first = 0; first < desc.part_rows[part]; first += scratch.slab_rows) {
      const int count = std::min(scratch.slab_rows, desc.part_rows[part] - first);
      void* out = workspace_at<void>(args.out, out_bytes * column);
      multiply_slab(static_cast<int>(part), first, count, out, args.out_stride);
      if (desc.gated) {
        multiply_slab(1, first, count, up, count);
        auto* gate = static_cast<Bf16*>(out);
        swiglu_strided(queue_, {gate, up, gate, args.rows, count, args.out_stride}, count);
      }
      column += count;
    }
  }
}

}  // namespace nybble::gpu
