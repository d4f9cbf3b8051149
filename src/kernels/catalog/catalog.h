// Every kernel's declaration, as host data that is built whether or not its back end is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/weight.h"
#include "device/device_info.h"
#include "ops/ops.h"

namespace nybble {

// The largest launch that a workspace must serve.
struct LaunchSize {
  int num_tokens = 1;  // in all
  int sequences = 1;   // attention, gated_delta, delta_rule
  int context = 1;     // attention: the most tokens of one sequence
};

enum class MatrixUnit : uint8_t { none, fp4, fp8, bf16, fp16, int8 };

inline constexpr int kAnyTokens = std::numeric_limits<int>::max();

// A kernel that requantizes takes each weight as E4M3(element * scale / this), and scales each
// token's input by the power of two that gives its largest element this exponent.
inline constexpr float kRequantizedWeightDivisor = 8;
inline constexpr int kRequantizedInputExponent = 7;

// A kernel on FP4 tensor cores takes its input as a sum of NVFP4 terms, each of what the ones
// before it leave. One scale serves them all: the checkpoint's input scale, for a single term in a
// dense layer that declares 4 bits, and otherwise the power of two that gives the token's largest
// element this exponent.
inline constexpr int kFp4InputExponent = 10;
constexpr int fp4_terms(int activation_bits) {
  return activation_bits == 16 ? 3 : activation_bits / 4;
}

// The operations next to a GEMM that its launch might compute too. See LinearArgs and MoeArgs.
struct Neighbors {
  bool norm = false;
  const LinearProblem* sibling = nullptr;
  const LinearProblem* next = nullptr;
  const ExpertLinearProblem* down = nullptr;  // of the mixture whose gate and up it is
};

// Those that it does compute.
struct Fusions {
  bool norm = false;     // as a prologue
  bool sibling = false;  // on SMs that would be idle
  bool next = false;     // the epilogue quantizes that GEMM's input, and the same kernel runs it
  bool moe = false;      // route, down and combine, in one more launch

  // Of the launches that they save.
  int count() const { return int{norm} + int{sibling} + int{next} + 2 * int{moe}; }
  bool operator==(const Fusions&) const = default;
};

// Where a kernel is chosen by `num_tokens`, the operations on a Batch or on PackedSequences count
// the tokens of their longest sequence. The others count all tokens, and so does gated_delta unless
// each sequence has one.
struct KernelInfo {
  std::string_view name;  // unique among the kernels of its device kind
  std::string_view summary;
  std::string_view op = LinearArgs::kOp;
  DeviceKind device = DeviceKind::cpu;
  Features needs = 0;
  size_t shared_bytes = 0;       // per block, at least
  Layout layout = Layout::none;  // of the weight that it reads
  MatrixUnit matrix_unit = MatrixUnit::none;
  int activation_bits = 16;
  bool requantizes = false;  // rounds NVFP4 weights again, so only --activation-bits may allow it
  bool rounds_accumulators = false;  // to BF16, before it scales them
  bool defers_updates = false;       // of the recurrent state, as far as DeferredUpdates allows
  bool saves_snapshots = false;      // see GatedDeltaArgs
  int min_tokens = 1;
  int max_tokens = kAnyTokens;
  // A limit below max_tokens that depends on the shape. Null sets none.
  int (*token_limit)(const Problem&, const DeviceInfo&) = nullptr;
  // Which of these neighbors it computes in the same launch. Null fuses none.
  Fusions (*fuses)(const Problem&, const Neighbors&, int num_tokens, const DeviceInfo&) = nullptr;
  // Why it cannot serve this format or shape, if it cannot. Null serves all.
  std::optional<std::string> (*declines)(const Problem&) = nullptr;
  // Enough for every launch up to that size. Null needs none.
  size_t (*workspace_bytes)(const Problem&, const LaunchSize&, const DeviceInfo&) = nullptr;
  // Estimated microseconds, with nothing fused; the cheapest candidate wins. Null marks the
  // fallback kernel of an operation, which serves only where no other does.
  double (*cost)(const Problem&, int num_tokens, const DeviceInfo&) = nullptr;
};

std::span<const KernelInfo> cpu_kernels();
std::span<const KernelInfo> cuda_kernels();
std::span<const KernelInfo> hip_kernels();
std::span<const KernelInfo> kernels_for(DeviceKind device);

// Why a candidate is not used.
struct Refusal {
  enum class Cause : uint8_t {
    device,      // the device lacks something
    checkpoint,  // the format, shape or declared precision does not allow it
    build,       // this build lacks it
    tokens,      // it is not written for this many tokens
    slower,
    self_check,  // it failed its check on this device
  };
  Cause cause;
  std::string reason;
};

// What stops `kernel` from computing `problem` on `device`, at any precision and token count.
std::optional<Refusal> refusal(const KernelInfo& kernel, const Problem& problem,
                               const DeviceInfo& device);

size_t workspace_bytes(const KernelInfo& kernel, const Problem& problem, const LaunchSize& size,
                       const DeviceInfo& device);

// Whether it is written for that many tokens of this problem.
bool serves(const KernelInfo& kernel, const Problem& problem, int num_tokens,
            const DeviceInfo& device);

Fusions fusions(const KernelInfo& kernel, const Problem& problem, const Neighbors& neighbors,
                int num_tokens, const DeviceInfo& device);

std::string_view matrix_unit_name(MatrixUnit unit);

}  // namespace nybble
