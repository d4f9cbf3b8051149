// The CUDA kernels. Costs are fitted to an H200 (bench/kernel_bench.cpp); only their order matters.
#include <algorithm>

#include "catalog/catalog.h"
#include "catalog/gpu_geometry.h"
#include "core/error.h"

namespace nybble {
namespace {

using Reason = std::optional<std::string>;

constexpr double kBytesPerMicrosecond = 3.9e6;
constexpr double kLaunchMicroseconds = 4;

double flops(const Problem& problem, int rows) {
  return 2.0 * rows * problem.weight.rows() * problem.weight.cols;
}

double read_time(const Problem& problem) {
  return static_cast<double>(problem.weight.stored_bytes()) / kBytesPerMicrosecond;
}

double vector_cost(const Problem& problem, int, const DeviceInfo&) {
  return kLaunchMicroseconds / 2 + read_time(problem);
}

Reason vector_declines(const Problem& problem) {
  if (problem.weight.cols % kStepCols == 0) return std::nullopt;
  return "the weight's width is not a multiple of 16";
}

// Every group of tokens reads the weights again, and every strip reads the input.
double strips_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const int blocks = count_strips(problem.weight) * ceil_div(rows, kStripTokens);
  const double block_time = problem.weight.cols / 2400.0;
  const double per_block = problem.weight.format.element == Element::e2m1 ? 1 : 1.4;
  return 1.5 + std::max({1.45 * read_time(problem), block_time,
                         block_time * per_block * blocks / device.processors});
}

Reason strips_declines(const Problem& problem) {
  if (problem.weight.cols % 8 != 0) return "the weight's width is not a multiple of 8";
  if (count_strips(problem.weight) > 65535) return "the weight has over a million rows";
  return std::nullopt;
}

double wgmma_cost(const Problem& problem, int rows, const DeviceInfo&) {
  const int tokens = WgmmaBlock::for_rows(rows).tokens;
  const double adding_pieces = 6.0 * tokens / 128;
  return kLaunchMicroseconds + adding_pieces +
         std::max(read_time(problem), flops(problem, round_up(rows, tokens)) / 640e6);
}

size_t wgmma_workspace(const Problem&, const LaunchSize& size, const DeviceInfo& device) {
  return WgmmaBlock::for_rows(size.rows).partial_sum_bytes(device.processors);
}

template <bool kFp8>
double cublas_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight;
  const double unpacked_time = flops(problem, 1) / (kFp8 ? 2 : 1) / kBytesPerMicrosecond;
  // Tiles of 128 by 128 go to the multiprocessors in whole rounds.
  const int64_t tiles = int64_t{ceil_div(rows, 128)} * ceil_div(weight.rows(), 128);
  const double product_time = 2.0 * 128 * 128 * weight.cols *
                              static_cast<double>(round_up(tiles, device.processors)) /
                              (kFp8 ? 1350e6 : 720e6);
  const double activation_bytes =
      1.0 * rows * ((kFp8 ? 3 * weight.cols : 0) + (weight.gated ? 6 * weight.outputs() : 0));
  const double launches = 15.0 * static_cast<double>(weight.part_rows.size()) - 5;
  return launches + read_time(problem) + unpacked_time + std::max(unpacked_time, product_time) +
         activation_bytes / kBytesPerMicrosecond;
}

template <bool kFp8>
size_t cublas_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return CublasScratch(problem.weight, size.rows, kFp8).bytes;
}

Reason cublas_declines(const Problem& problem) {
  const auto ragged = [](int size) { return size % 16 != 0; };
  const WeightDesc& weight = problem.weight;
  if (ragged(weight.cols) ||
      std::any_of(weight.part_rows.begin(), weight.part_rows.end(), ragged)) {
    return "the weight's sides are not multiples of 16";
  }
  return std::nullopt;
}

Reason cublas_fp8_declines(const Problem& problem) {
  if (problem.weight.format != kFp8Weights) {
    return format_text("it takes FP8 weights with an input scale, and these are {}",
                       format_name(problem.weight.format));
  }
  return cublas_declines(problem);
}

// Around the product, the weights, the input and the output each take a pass of their own.
double requantized_cost(const Problem& problem, int rows, const DeviceInfo&) {
  const WeightDesc& weight = problem.weight;
  const double slab_time = flops(problem, 1) / 2 / kBytesPerMicrosecond;
  const double product_time = flops(problem, round_up(rows, 128)) / 1300e6;
  const double activation_bytes = rows * (3.0 * weight.cols + 4.0 * weight.rows());
  return 20 + read_time(problem) + 2 * slab_time + std::max(slab_time, product_time) +
         activation_bytes / kBytesPerMicrosecond;
}

size_t requantized_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return RequantizedScratch(problem.weight, size.rows).bytes;
}

Reason requantized_declines(const Problem& problem) {
  if (problem.weight.format.element == Element::e2m1) return std::nullopt;
  return format_text("it takes NVFP4 weights, and these are {}",
                     format_name(problem.weight.format));
}

Reason head_size_declines(const Problem& problem) {
  const int size = problem.attention.head_dim;
  if (size == 64 || size == 128 || size == 256) return std::nullopt;
  return format_text("it takes heads of 64, 128 or 256, and these have {}", size);
}

size_t decode_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device) {
  return DecodeSplits::bytes(problem.attention, size.sequences, device.processors);
}

size_t delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return DeltaScratch(problem.delta, size.rows, std::min(size.sequences, size.rows)).bytes;
}

size_t sample_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return sample_scratch_bytes(size.rows, problem.cols);
}

template <int kFixed, int kPerRow = 0>
double linear_in_rows(const Problem&, int rows, const DeviceInfo&) {
  return kFixed + 1.0 * kPerRow * rows;
}

constexpr DeviceKind kCuda = DeviceKind::cuda;

constexpr KernelInfo kKernels[] = {
    {.name = "embed",
     .summary = "gathers rows from the packed table",
     .op = Op::embed,
     .device = kCuda,
     .layout = Layout::gpu_tiles},
    {.name = "norm", .summary = "a block per row", .op = Op::norm, .device = kCuda},
    {.name = "swiglu", .summary = "element by element", .op = Op::swiglu, .device = kCuda},
    {.name = "rope_cache", .summary = "a wave per head", .op = Op::rope_cache, .device = kCuda},
    {.name = "sample",
     .summary = "a block per row, with no sort",
     .op = Op::sample,
     .device = kCuda,
     .workspace_bytes = sample_workspace},

    {.name = "linear_plain",
     .summary = "FP32 multiply-adds on the packed weights",
     .op = Op::linear,
     .device = kCuda,
     .layout = Layout::gpu_tiles},
    {.name = "linear_vector",
     .summary = "reads the packed weights straight into mma operands, and scales the sums",
     .op = Op::linear,
     .device = kCuda,
     .needs = kMmaSync,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .max_rows = 2,
     .declines = vector_declines,
     .cost = vector_cost},
    {.name = "linear_strips",
     .summary =
         "a block per 16 weight rows and 8 tokens, with both read straight into mma operands",
     .op = Op::linear,
     .device = kCuda,
     .needs = kMmaSync,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .max_rows = 1024,
     .declines = strips_declines,
     .cost = strips_cost},
    {.name = "linear_wgmma",
     .summary = "streams the packed weights and decodes them in registers for wgmma",
     .op = Op::linear,
     .device = kCuda,
     .needs = kWgmma | kTma,
     .shared_bytes = 209 << 10,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = wgmma_workspace,
     .cost = wgmma_cost},
    {.name = "linear_cublaslt_bf16",
     .summary = "widens a slab of weights into the workspace for cuBLASLt",
     .op = Op::linear,
     .device = kCuda,
     .needs = kMmaSync,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .min_rows = 9,
     .declines = cublas_declines,
     .workspace_bytes = cublas_workspace<false>,
     .cost = cublas_cost<false>},
    {.name = "linear_cublaslt_fp8",
     .summary = "quantizes the input with the checkpoint's scale for cuBLASLt's FP8 product",
     .op = Op::linear,
     .device = kCuda,
     .needs = kFp8Units,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_rows = 9,
     .declines = cublas_fp8_declines,
     .workspace_bytes = cublas_workspace<true>,
     .cost = cublas_cost<true>},
    {.name = "linear_cublaslt_requantized",
     .summary = "rounds a slab of NVFP4 weights, and each token's input, to FP8 for cuBLASLt",
     .op = Op::linear,
     .device = kCuda,
     .needs = kFp8Units,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .requantizes = true,
     .min_rows = 9,
     .declines = requantized_declines,
     .workspace_bytes = requantized_workspace,
     .cost = requantized_cost},

    {.name = "attention_plain",
     .summary = "a wave per query and head, in FP32",
     .op = Op::attention,
     .device = kCuda},
    {.name = "attention_decode",
     .summary = "splits the context, and reads the cache straight into mma operands",
     .op = Op::attention,
     .device = kCuda,
     .needs = kMmaSync,
     .matrix_unit = MatrixUnit::bf16,
     .max_rows = 1,
     .declines = head_size_declines,
     .workspace_bytes = decode_workspace,
     .cost = linear_in_rows<10>},
    {.name = "attention_mma",
     .summary = "flash attention over the pages, 32 tokens at a time",
     .op = Op::attention,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 96 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .declines = head_size_declines,
     .cost = linear_in_rows<60>},
    {.name = "attention_wgmma",
     .summary = "flash attention over the pages, with one loading and two computing warpgroups",
     .op = Op::attention,
     .device = kCuda,
     .needs = kWgmma,
     .shared_bytes = 225 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .declines = head_size_declines,
     .cost = linear_in_rows<30>},

    {.name = "gated_delta_recurrent",
     .summary = "convolution, recurrence and gated norm in one kernel, token by token",
     .op = Op::gated_delta,
     .device = kCuda,
     .cost = linear_in_rows<2, 2>},
    {.name = "gated_delta_chunked",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = Op::gated_delta,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 85 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_rows<28>},
    {.name = "gated_delta_wgmma",
     .summary = "the chunked form, with the scan's products on warpgroups",
     .op = Op::gated_delta,
     .device = kCuda,
     .needs = kWgmma,
     .shared_bytes = 197 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_rows<27>},
};

}  // namespace

std::span<const KernelInfo> cuda_kernels() { return kKernels; }

}  // namespace nybble
