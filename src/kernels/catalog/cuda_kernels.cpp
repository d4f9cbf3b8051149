// The CUDA kernels. Costs are fitted to an H200 (bench/kernel_bench.cpp), and scaled to other cards
// by their published rates. Only their order matters.
#include <algorithm>

#include "base/error.h"
#include "kernels/catalog/blackwell_kernels.h"
#include "kernels/catalog/cuda_rates.h"
#include "kernels/catalog/gpu_geometry.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

using Reason = std::optional<std::string>;

bool is_4_bit(const Problem& problem) {
  return words_per_octet(tile_code(problem.weight.format)) == 1;
}

// At Hopper's bandwidth, decoding takes about as long as reading.
bool is_bound_by_decoding(const Problem& problem, const DeviceInfo& device) {
  return is_4_bit(problem) && (device.features & kWgmma) != 0;
}

Reason vector_declines(const Problem& problem) {
  if (problem.weight.cols % kStepCols == 0) return std::nullopt;
  return "the weight's width is not a multiple of 16";
}

// Every group of tokens reads the weights again, and every strip reads the input.
double strips_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const int blocks = count_strips(problem.weight) * ceil_div(rows, kStripTokens);
  const double block_time = problem.weight.cols / 2400.0;
  const double per_block = is_4_bit(problem) ? 1 : 1.4;
  return 1.5 + std::max({1.45 * read_time(problem, device), block_time,
                         block_time * per_block * blocks / device.num_sms,
                         flops(problem, round_up(rows, kStripTokens)) / rates(device).bf16});
}

// On Hopper, linear_vector reads more slowly than linear_wgmma. It makes up for that by computing
// the norm, up to 2 rows, and for FP8 weights by computing a narrow layer beside them.
double vector_slowdown(const Problem& problem, int rows, const DeviceInfo& device) {
  if ((device.features & kWgmma) == 0) return 1;
  // Decoding leaves its warps little time to issue their own copies.
  if (is_4_bit(problem)) return rows <= 2 ? 1.01 : 1.08;
  const bool is_8_bit = words_per_octet(tile_code(problem.weight.format)) == 2;
  return is_8_bit && rows > 2 && !problem.shares_input ? 1.04 : 1;
}

double vector_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  if (!VectorBlock(problem.weight, rows, device.shared_bytes_per_block).fits()) {
    return 0.1 + strips_cost(problem, rows, device);  // which it would call
  }
  // Nothing is multiplied until the whole input is on chip. The figure for one row is fitted to
  // whole decode steps, where this kernel does better than it does alone: Llama-70B loses 7%
  // without it.
  const double staging_time = problem.weight.cols * (rows == 1 ? 0.85 : 2 + rows) / 25500;
  return 1 + staging_time + vector_slowdown(problem, rows, device) * read_time(problem, device);
}

Reason strips_declines(const Problem& problem) {
  if (count_strips(problem.weight) > 65535) return "the weight has over a million rows";
  return ragged_width_declines(problem);
}

double expert_strips_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, tokens);
  const double passes = load.experts * std::max(1.0, (load.rows + 4) / kStripTokens);
  return 3 + 1.6 * passes * read_time(problem, device);
}

// A block takes its tiles one after another, however few blocks there are.
double mma_time(const Problem& problem, double runs, double rows, const DeviceInfo& device) {
  const double tiles = ceil_div(problem.weight.cols, kTileCols);
  const double blocks = runs * count_row_tiles(problem.weight) / device.num_sms;
  const double tile_flops = 2.0 * kTileRows * kTileCols * std::min<double>(rows + 8, kRunRows);
  const double tile_time =
      0.14 + tile_flops / std::min(3.7e6, 1.5 * rates(device).bf16 / device.num_sms);
  return kLaunchMicroseconds + std::max(1.5, blocks) * (tiles + 2) * tile_time;
}

double mma_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  return std::max(kLaunchMicroseconds + 1.3 * read_time(problem, device),
                  mma_time(problem, ceil_div(rows, kRunRows), rows, device));
}

double expert_mma_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, tokens);
  const double runs = load.experts * std::max(1.0, load.rows / kRunRows);
  const double slowdown = is_bound_by_decoding(problem, device) ? 2.2 : 1.3;
  return std::max(kLaunchMicroseconds + slowdown * load.experts * read_time(problem, device),
                  mma_time(problem, runs, load.rows, device));
}

double wgmma_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const int tokens = wgmma_tokens(problem.weight, rows);
  const double adding_pieces = 6.0 * tokens / 128;
  const double decoding_time = tokens <= 64 ? flops(problem, 1 + tokens / 56.0) / 17.5e6 : 0;
  // A block is cut into 8 pieces at most, and each is read by one multiprocessor.
  const double piece_time = read_time(problem, device) / count_row_tiles(problem.weight) * 12;
  const double rate = tokens < 256 ? 670e6 : is_4_bit(problem) ? 770e6 : 570e6;
  return 2 + adding_pieces +
         std::max({read_time(problem, device), decoding_time, piece_time,
                   flops(problem, round_up(rows, tokens)) / rate});
}

size_t wgmma_workspace(const Problem&, const LaunchSize& size, const DeviceInfo& device) {
  return wgmma_scratch_bytes(size.rows, device.num_sms);
}

template <bool kFp8>
double cublas_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight;
  const double unpacked_time = flops(problem, 1) / (kFp8 ? 2 : 1) / rates(device).bytes;
  // Tiles of 128 by 128 go to the multiprocessors in whole rounds.
  const int64_t tiles = int64_t{ceil_div(rows, 128)} * ceil_div(weight.rows(), 128);
  const double product_time = 2.0 * 128 * 128 * weight.cols *
                              static_cast<double>(round_up(tiles, device.num_sms)) /
                              (kFp8 ? rates(device).fp8 : rates(device).bf16);
  const double activation_bytes =
      1.0 * rows * ((kFp8 ? 3 * weight.cols : 0) + (weight.gated ? 6 * weight.outputs() : 0));
  const double launches = 15.0 * static_cast<double>(weight.part_rows.size()) - 5;
  return launches + read_time(problem, device) + unpacked_time +
         std::max(unpacked_time, product_time) + activation_bytes / rates(device).bytes;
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
  if (auto reason = static_fp8_declines(problem)) return reason;
  return cublas_declines(problem);
}

// Around the product, the weights, the input and the output each take a pass of their own.
double requantized_cost(const Problem& problem, int rows, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight;
  const double slab_time = flops(problem, 1) / 2 / rates(device).bytes;
  const double product_time = flops(problem, round_up(rows, 128)) / (0.96 * rates(device).fp8);
  const double activation_bytes = rows * (3.0 * weight.cols + 4.0 * weight.rows());
  return 20 + read_time(problem, device) + 2 * slab_time + std::max(slab_time, product_time) +
         activation_bytes / rates(device).bytes;
}

size_t decode_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo& device) {
  return DecodeSplits::bytes(problem.attention, size.sequences, device.num_sms);
}

size_t bare_delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return BareDeltaScratch(problem.delta, size.rows, size.sequences).bytes;
}

Reason triangle_declines(const Problem& problem) {
  if (problem.cols == kLargestTriangle) return std::nullopt;
  return format_text("it takes chunks of {}, and these have {}", kLargestTriangle, problem.cols);
}

constexpr DeviceKind kCuda = DeviceKind::cuda;

constexpr KernelInfo kKernels[] = {
    {.name = "linear_vector",
     .summary = "holds the input on chip, streams the packed weights past it, and scales the sums",
     .op = Op::linear,
     .device = kCuda,
     .needs = kMmaSync,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .takes_norm = true,
     .takes_next = true,
     .max_tokens = 4,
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
     .max_tokens = 1024,
     .declines = strips_declines,
     .cost = strips_cost},
    {.name = "linear_mma",
     .summary =
         "a block per 128 weight rows and 64 tokens, decoding the packed weights in registers",
     .op = Op::linear,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 72 << 10,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .min_tokens = 9,
     .declines = ragged_width_declines,
     .cost = mma_cost},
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
     .min_tokens = 9,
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
     .takes_norm = true,
     .min_tokens = 9,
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
     .rounds_products = true,
     .takes_norm = true,
     .min_tokens = 9,
     .declines = nvfp4_declines,
     .workspace_bytes = requantized_workspace,
     .cost = requantized_cost},

    {.name = "expert_strips",
     .summary = "reads each chosen expert's packed weights straight into mma operands",
     .op = Op::expert_linear,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 37 << 10,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .max_tokens = 1024,
     .declines = ragged_width_declines,
     .cost = expert_strips_cost},
    {.name = "expert_mma",
     .summary = "a block per 128 weight rows and 64 of an expert's tokens, decoding in registers",
     .op = Op::expert_linear,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 72 << 10,
     .layout = Layout::gpu_tiles,
     .matrix_unit = MatrixUnit::bf16,
     .declines = ragged_width_declines,
     .cost = expert_mma_cost},

    {.name = "attention_decode",
     .summary = "splits the context among blocks, whose warps each stream their own tokens",
     .op = Op::attention,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 99 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .max_tokens = 1,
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

    {.name = "gated_delta_chunked",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = Op::gated_delta,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 86 << 10,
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
    {.name = "delta_rule_chunked",
     .summary = "gated_delta_chunked without its convolution and norm",
     .op = Op::delta_rule,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 86 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = bare_delta_workspace,
     .cost = linear_in_rows<16>},
    {.name = "delta_rule_wgmma",
     .summary = "gated_delta_wgmma without its convolution and norm",
     .op = Op::delta_rule,
     .device = kCuda,
     .needs = kWgmma,
     .shared_bytes = 197 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .workspace_bytes = bare_delta_workspace,
     .cost = linear_in_rows<15>},
    {.name = "solve_tril_mma",
     .summary = "a warp per triangle: substitution on the diagonal, and split products below it",
     .op = Op::solve_tril,
     .device = kCuda,
     .needs = kMmaSync,
     .shared_bytes = 52 << 10,
     .matrix_unit = MatrixUnit::bf16,
     .declines = triangle_declines,
     .cost = linear_in_rows<4>},
};

}  // namespace

std::span<const KernelInfo> cuda_kernels() {
  static const std::vector<KernelInfo> kernels = [] {
    std::vector<KernelInfo> all = portable_kernels(kCuda);
    all.insert(all.end(), std::begin(kKernels), std::end(kKernels));
    for (const KernelInfo& kernel : blackwell_kernels()) all.push_back(kernel);
    return all;
  }();
  return kernels;
}

}  // namespace nybble
