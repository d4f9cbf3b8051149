// The CUDA kernels for GEMMs and the delta rule. Costs are fitted to an H200
// (bench/kernel_bench.cpp), and scaled to other GPUs by their own rates. Only their order matters.
#include "kernels/catalog/cuda_kernels.h"

#include <algorithm>

#include "base/error.h"
#include "kernels/catalog/gpu_portable_kernels.h"

namespace nybble {
namespace {

using Reason = std::optional<std::string>;

bool is_4_bit(const Problem& problem) {
  return words_per_vec8(tile_code(problem.weight().format)) == 1;
}

Reason vector_declines(const Problem& problem) {
  if (problem.weight().size_k % kStepCols == 0) return std::nullopt;
  return "the weight's width is not a multiple of 16";
}

// Every group of tokens reads the weights again, and every MMA tile reads the input.
double strips_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const int blocks = count_mma_tiles(problem.weight()) * ceil_div(num_tokens, kMmaTokens);
  const double block_time = problem.weight().size_k / 2400.0;
  // Unless the weight is BF16 a block has four warps, and each waits for memory every few tiles.
  const bool is_bf16 = gpu_tile_code(problem.weight()) == TileCode::bf16;
  const double waiting_time = is_bf16 ? 0 : 4 * block_time;
  // However narrow the weight, a block takes 1.2 us. An SM holds one of sixteen warps, or four.
  const double per_block =
      std::max(block_time * (is_4_bit(problem) ? 1 : 1.4), is_bf16 ? 1.2 : 0.3);
  const double block_bytes =
      static_cast<double>(problem.weight().stored_bytes()) / count_mma_tiles(problem.weight()) +
      2.0 * std::min(num_tokens, kMmaTokens) * problem.weight().size_k;
  return 1.5 + std::max({blocks * block_bytes / rates(device).l2_bytes(),
                         scaled_slowdown(1.45, device) * read_time(problem, device), block_time,
                         waiting_time, per_block * blocks / device.num_sms,
                         flops(problem, round_up(num_tokens, kMmaTokens)) / rates(device).bf16});
}

int vector_token_limit(const Problem& problem, const DeviceInfo& device) {
  int limit = VectorBlock::kMaxTokens;
  while (limit > 0 && !VectorBlock(problem.weight(), limit, streaming_bytes(device)).fits())
    --limit;
  return limit;
}

// Whether a narrow BF16 layer would end no later on the SMs that this one leaves idle.
bool fits_beside(const WeightDesc& weight, const WeightDesc& sibling, int num_tokens,
                 const DeviceInfo& device) {
  const int blocks = VectorBlock::count(weight, device.num_sms);
  const int idle = device.num_sms - blocks;
  return idle > 0 && gpu_tile_code(sibling) == TileCode::bf16 &&
         VectorBlock(sibling, num_tokens, streaming_bytes(device)).fits() &&
         ceil_div(count_mma_tiles(sibling), idle) * words_per_vec8(TileCode::bf16) <=
             ceil_div(count_mma_tiles(weight), blocks) * words_per_vec8(gpu_tile_code(weight));
}

Fusions vector_fuses(const Problem& problem, const Neighbors& neighbors, int num_tokens,
                     const DeviceInfo& device) {
  return {.norm = neighbors.norm && num_tokens <= VectorBlock::norm_tokens(problem.weight().size_k),
          .sibling = neighbors.sibling != nullptr &&
                     fits_beside(problem.weight(), neighbors.sibling->weight, num_tokens, device)};
}

// The time that it takes to read the weights, over that of a plain copy. The figures are fitted to
// whole decode steps, where it fetches weights while the kernel before it ends.
double vector_slowdown(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  if ((device.features & kWgmma) == 0) return 1;
  // At Hopper's bandwidth, dequantizing leaves its warps little time to issue their own copies.
  if (is_4_bit(problem)) return num_tokens == 1 ? 1.01 : 1.08;
  const bool is_8_bit = words_per_vec8(tile_code(problem.weight().format)) == 2;
  return is_8_bit && num_tokens > 2 ? 1.04 : 1;
}

double vector_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  // Nothing is multiplied until the whole input is on chip. The figure for one token is fitted to
  // whole steps too: Llama-70B loses 7% without it.
  const double per_input = (num_tokens == 1 ? 0.85 : 2 + num_tokens) / 25500;
  return 1 + per_input * problem.weight().size_k +
         vector_slowdown(problem, num_tokens, device) * read_time(problem, device);
}

Reason strips_declines(const Problem& problem) {
  if (count_mma_tiles(problem.weight()) > 65535) return "the weight has over a million rows";
  return ragged_width_declines(problem);
}

double expert_strips_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, tokens);
  const double passes = load.experts * std::max(1.0, (load.num_tokens + 4) / kMmaTokens);
  return 3 + scaled_slowdown(1.6, device) * passes * read_time(problem, device);
}

// A block takes its tiles one after another, however few blocks there are.
double expert_mma_time(const Problem& problem, double m_tiles, double num_tokens,
                       const DeviceInfo& device) {
  const double tiles = ceil_div(problem.weight().size_k, kTileCols);
  const double blocks = m_tiles * count_row_tiles(problem.weight()) / device.num_sms;
  const double tile_flops =
      2.0 * kTileRows * kTileCols * std::min<double>(num_tokens + 8, kExpertTileTokens);
  const double tile_time =
      std::max(0.14 + tile_flops / 3.7e6, tile_flops * device.num_sms / rates(device).bf16);
  return kLaunchMicroseconds + std::max(1.5, blocks) * (tiles + 2) * tile_time;
}

// Dequantizing takes turns with the MMAs, as if a block had more tokens. On Hopper and the B200,
// mma.sync has only a part of the tensor cores' rate.
double mma_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const int tokens = MmaBlock::tokens(num_tokens);
  const int token_blocks = ceil_div(num_tokens, tokens);
  const double rate = std::min(rates(device).bf16, 3.7e6 * device.num_sms);
  const double gemm_time =
      token_blocks * (flops(problem, tokens) / rate + flops(problem, 1) / 0.2e6 / device.num_sms);
  const double weight_time = ceil_div(token_blocks, MmaBlock::kGroup) * read_time(problem, device);
  const int workers = token_blocks * count_row_tiles(problem.weight()) * MmaBlock::kMaxSplits;
  return kLaunchMicroseconds + tokens / 16.0 +
         std::max(weight_time, gemm_time) * std::max(1.0, 1.0 * device.num_sms / workers);
}

size_t mma_workspace(const Problem&, const LaunchSize& size, const DeviceInfo& device) {
  return MmaBlock::scratch_bytes(size.num_tokens, device.num_sms);
}

double expert_mma_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, tokens);
  const double m_tiles = load.experts * std::max(1.0, load.num_tokens / kExpertTileTokens);
  const double slowdown = scaled_slowdown(is_4_bit(problem) ? 2.2 : 1.3, device);
  return std::max(kLaunchMicroseconds + slowdown * load.experts * read_time(problem, device),
                  expert_mma_time(problem, m_tiles, load.num_tokens, device));
}

Reason expert_wgmma_declines(const Problem& problem) {
  const auto& [weight, route, activation, bias] = problem.as<ExpertLinearProblem>();
  if (!is_4_bit(problem)) {
    return format_text("it takes 4-bit weights, and these are {}", format_name(weight.format));
  }
  if (count_row_tiles(weight) > 4096) return "an expert has over half a million rows";
  if (Epilogue{.activation = activation}.outputs(weight) % 8 != 0) {
    return "its outputs are not a multiple of 8";
  }
  return ragged_width_declines(problem);
}

double expert_wgmma_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  const ExpertLoad load = expert_load(problem, tokens);
  // A block takes a whole row of tiles, however few blocks there are.
  const double block_time = problem.weight().size_k / 300.0;
  return 4 + std::max({block_time, 1.15 * load.experts * read_time(problem, device),
                       flops(problem, load.experts * (load.num_tokens + 24)) / 640e6});
}

double wgmma_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const int tokens = wgmma_tokens(problem.weight(), num_tokens);
  const bool is_split = 2 * count_row_tiles(problem.weight()) < device.num_sms;
  const double reduction_time = std::max(6.0 * tokens / 128, is_split && tokens == 8 ? 1.0 : 0.0);
  const double dequant_time = tokens <= 64 ? flops(problem, 1 + tokens / 56.0) / 17.5e6 : 0;
  // A block is split into 8 partials at most, and each is read by one SM.
  const double split_time = read_time(problem, device) / count_row_tiles(problem.weight()) * 12;
  const double rate = tokens <= 128        ? 670e6
                      : !is_4_bit(problem) ? 570e6
                      : tokens == 192      ? 735e6
                                           : 770e6;
  return 2 + reduction_time +
         std::max({read_time(problem, device), dequant_time, split_time,
                   flops(problem, round_up(num_tokens, tokens)) / rate});
}

size_t wgmma_workspace(const Problem&, const LaunchSize& size, const DeviceInfo& device) {
  return wgmma_scratch_bytes(size.num_tokens, device.num_sms);
}

// The input is quantized first, and blocks of 128 tokens are bound by the L2 cache.
double wgmma_fp8_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const double input_time = 3.0 * num_tokens * problem.weight().size_k / rates(device).bytes;
  return 10 + input_time +
         std::max(read_time(problem, device), flops(problem, round_up(num_tokens, 128)) / 950e6);
}

size_t wgmma_fp8_workspace(const Problem& problem, const LaunchSize& size,
                           const DeviceInfo& device) {
  return wgmma_scratch_bytes(std::max(size.num_tokens, 128), device.num_sms) +
         size_t{1} * size.num_tokens * problem.weight().size_k;
}

template <bool kFp8>
double cublas_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const auto& [weight, epilogue] = problem.as<LinearProblem>();
  const double unpacked_time = flops(problem, 1) / (kFp8 ? 2 : 1) / rates(device).bytes;
  // Tiles of 128 by 128 go to the SMs in whole rounds.
  const int64_t tiles = int64_t{ceil_div(num_tokens, 128)} * ceil_div(weight.size_n(), 128);
  const double gemm_time = 2.0 * 128 * 128 * weight.size_k *
                           static_cast<double>(round_up(tiles, device.num_sms)) /
                           (kFp8 ? rates(device).fp8 : rates(device).bf16);
  const double activation_bytes =
      1.0 * num_tokens *
      ((kFp8 ? 3 * weight.size_k : 0) + (epilogue.bias || epilogue.activation == Activation::relu2
                                             ? 8 * weight.size_n()
                                         : epilogue.is_gated() ? 3 * weight.size_n()
                                                               : 0));
  const double launches = 15.0 * static_cast<double>(weight.part_sizes.size()) - 5;
  return launches + read_time(problem, device) + unpacked_time +
         std::max(unpacked_time, gemm_time) + activation_bytes / rates(device).bytes;
}

Reason cublas_declines(const Problem& problem) {
  const auto ragged = [](int size) { return size % 16 != 0; };
  const WeightDesc& weight = problem.weight();
  if (ragged(weight.size_k) ||
      std::any_of(weight.part_sizes.begin(), weight.part_sizes.end(), ragged)) {
    return "the weight's sides are not multiples of 16";
  }
  return std::nullopt;
}

Reason cublas_fp8_declines(const Problem& problem) {
  if (auto reason = static_fp8_declines(problem)) return reason;
  return cublas_declines(problem);
}

// Around the GEMM, the weights, the input and the output each take a pass of their own.
double requantized_cost(const Problem& problem, int num_tokens, const DeviceInfo& device) {
  const WeightDesc& weight = problem.weight();
  const double chunk_time = flops(problem, 1) / 2 / rates(device).bytes;
  const double gemm_time = flops(problem, round_up(num_tokens, 128)) / (0.96 * rates(device).fp8);
  const double activation_bytes = num_tokens * (3.0 * weight.size_k + 4.0 * weight.size_n());
  return 20 + read_time(problem, device) + 2 * chunk_time + std::max(chunk_time, gemm_time) +
         activation_bytes / rates(device).bytes;
}

double short_delta_cost(const Problem&, int num_tokens, const DeviceInfo&) {
  return 11 + 0.037 * num_tokens;
}

size_t bare_delta_workspace(const Problem& problem, const LaunchSize& size, const DeviceInfo&) {
  return BareDeltaScratch(problem.as<DeltaRuleProblem>().shape, size.num_tokens, size.sequences)
      .bytes;
}

Reason triangle_declines(const Problem& problem) {
  const int size = problem.as<SolveTrilProblem>().size;
  if (size == kLargestTriangle) return std::nullopt;
  return format_text("it takes chunks of {}, and these have {}", kLargestTriangle, size);
}

constexpr KernelInfo kCudaKernels[] = {
    {.name = "linear_vector",
     .summary =
         "holds the input on chip, streams the packed weights past it, and scales the accumulators",
     .needs = kMmaSync,
     .max_tokens = VectorBlock::kMaxTokens,
     .token_limit = vector_token_limit,
     .fuses = vector_fuses,
     .declines = vector_declines,
     .cost = vector_cost},
    {.name = "linear_strips",
     .summary =
         "a block per 16 weight rows and 8 tokens, with both read straight into mma operands",
     .needs = kMmaSync,
     .max_tokens = 1024,
     .declines = strips_declines,
     .cost = strips_cost},
    {.name = "linear_mma",
     .summary = "streams the packed weights and dequantizes them in registers for mma.sync",
     .needs = kMmaSync,
     .shared_bytes = MmaBlock::kSharedBytes,
     .declines = ragged_width_declines,
     .workspace_bytes = mma_workspace,
     .cost = mma_cost},
    {.name = "linear_wgmma",
     .summary = "streams the packed weights and dequantizes them in registers for wgmma",
     .needs = kWgmma | kTma,
     .shared_bytes = 209 << 10,
     .workspace_bytes = wgmma_workspace,
     .cost = wgmma_cost},
    {.name = "linear_wgmma_fp8",
     .summary = "quantizes the input with the checkpoint's scale, and streams the packed weights",
     .needs = kWgmma | kTma | kFp8Units,
     .shared_bytes = 209 << 10,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = 65,
     .fuses = fuses_norm,
     .declines = static_fp8_declines,
     .workspace_bytes = wgmma_fp8_workspace,
     .cost = wgmma_fp8_cost},
    {.name = "linear_cublaslt_bf16",
     .summary = "dequantizes a chunk of weights into the workspace for cuBLASLt",
     .needs = kMmaSync,
     .min_tokens = 9,
     .declines = cublas_declines,
     .workspace_bytes = cublas_workspace<CublasOperands::bf16>,
     .cost = cublas_cost<false>},
    {.name = "linear_cublaslt_fp8",
     .summary = "quantizes the input with the checkpoint's scale for cuBLASLt's FP8 GEMM",
     .needs = kFp8Units,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .min_tokens = 9,
     .fuses = fuses_norm,
     .declines = cublas_fp8_declines,
     .workspace_bytes = cublas_workspace<CublasOperands::fp8>,
     .cost = cublas_cost<true>},
    {.name = "linear_cublaslt_requantized",
     .summary = "rounds a chunk of NVFP4 weights, and each token's input, to FP8 for cuBLASLt",
     .needs = kFp8Units,
     .matrix_unit = MatrixUnit::fp8,
     .activation_bits = 8,
     .requantizes = true,
     .rounds_accumulators = true,
     .min_tokens = 9,
     .fuses = fuses_norm,
     .declines = nvfp4_declines,
     .workspace_bytes = cublas_workspace<CublasOperands::requantized>,
     .cost = requantized_cost},

    {.name = "expert_vector",
     .summary = "linear_vector for each of a token's experts, with the top-k redone in each block",
     .op = ExpertLinearArgs::kOp,
     .needs = kMmaSync,
     .max_tokens = VectorBlock::kExpertTokens,
     .token_limit = expert_vector_token_limit,
     .fuses = expert_vector_fuses,
     .declines = vector_declines,
     .cost = expert_vector_cost},
    {.name = "expert_strips",
     .summary = "reads each chosen expert's packed weights straight into mma operands",
     .op = ExpertLinearArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 37 << 10,
     .max_tokens = 1024,
     .declines = ragged_width_declines,
     .cost = expert_strips_cost},
    {.name = "expert_mma",
     .summary =
         "a block per 128 weight rows and 64 of an expert's tokens, dequantizing in registers",
     .op = ExpertLinearArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 72 << 10,
     .declines = ragged_width_declines,
     .cost = expert_mma_cost},
    {.name = "expert_wgmma",
     .summary = "linear_wgmma over groups of each expert's tokens, which it gathers",
     .op = ExpertLinearArgs::kOp,
     .needs = kWgmma | kTma,
     .shared_bytes = 227 << 10,
     .declines = expert_wgmma_declines,
     .cost = expert_wgmma_cost},

    {.name = "gated_delta_decode",
     .summary = "the whole mixer for one token, which writes the state only every fourth step",
     .op = GatedDeltaArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 70 << 10,
     .defers_updates = true,
     .max_tokens = 1,
     .cost = linear_in_tokens<3>},
    {.name = "gated_delta_short",
     .summary = "solves and scans chunks of 16 tokens in one launch",
     .op = GatedDeltaArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 93 << 10,
     .saves_snapshots = true,
     .workspace_bytes = delta_workspace,
     .cost = short_delta_cost},
    {.name = "gated_delta_chunked",
     .summary = "solves chunks of 64 tokens in parallel, then scans them with the state on chip",
     .op = GatedDeltaArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 86 << 10,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_tokens<28>},
    {.name = "gated_delta_wgmma",
     .summary = "the chunked form, with the scan's MMAs on warpgroups",
     .op = GatedDeltaArgs::kOp,
     .needs = kWgmma,
     .shared_bytes = 197 << 10,
     .workspace_bytes = delta_workspace,
     .cost = linear_in_tokens<27>},
    {.name = "delta_rule_chunked",
     .summary = "gated_delta_chunked without its convolution and norm",
     .op = DeltaRuleArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 86 << 10,
     .workspace_bytes = bare_delta_workspace,
     .cost = linear_in_tokens<16>},
    {.name = "delta_rule_wgmma",
     .summary = "gated_delta_wgmma without its convolution and norm",
     .op = DeltaRuleArgs::kOp,
     .needs = kWgmma,
     .shared_bytes = 197 << 10,
     .workspace_bytes = bare_delta_workspace,
     .cost = linear_in_tokens<15>},
    {.name = "solve_tril_mma",
     .summary = "a warp per triangle: substitution on the diagonal, and split MMAs below it",
     .op = SolveTrilArgs::kOp,
     .needs = kMmaSync,
     .shared_bytes = 52 << 10,
     .declines = triangle_declines,
     .cost = linear_in_tokens<4>},
};

}  // namespace

int expert_vector_token_limit(const Problem& problem, const DeviceInfo& device) {
  const VectorBlock block(problem.weight(), 1, streaming_bytes(device), /*experts=*/true);
  if (!block.fits() || problem.route().is_partial()) return 0;
  return VectorBlock::kExpertTokens / (VectorBlock::has_small_blocks(problem.weight()) ? 1 : 2);
}

Fusions expert_vector_fuses(const Problem& problem, const Neighbors& neighbors, int,
                            const DeviceInfo& device) {
  if (neighbors.down == nullptr) return {};
  const WeightDesc& down = neighbors.down->weight;
  const int slots = problem.route().slots();
  return {.moe = tile_code(down.format) == tile_code(problem.weight().format) &&
                 down.size_k % kStepCols == 0 && slots <= CombiningBlock::kMaxSlots &&
                 CombiningBlock(down, slots, streaming_bytes(device)).fits()};
}

// Each assignment reads its expert, on SMs of its own.
double expert_vector_cost(const Problem& problem, int tokens, const DeviceInfo& device) {
  return 3 + scaled_slowdown(1.25, device) * tokens * problem.route().slots() *
                 read_time(problem, device);
}

std::span<const KernelInfo> cuda_kernels() {
  static const auto kernels =
      gpu_catalog(DeviceKind::cuda, {kCudaKernels, cuda_attention_kernels(), blackwell_kernels()});
  return kernels;
}

}  // namespace nybble
