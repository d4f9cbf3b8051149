// The operations that read a packed weight, and those that stand in for parts of a linear layer.
#pragma once

#include "base/weight.h"
#include "ops/linear/activation.h"
#include "ops/norm/norm.h"

namespace nybble {

// residual[t] = row tokens[t] of the table. A tied head shares the table, so it is packed too.
struct EmbedArgs {
  static constexpr std::string_view kOp = "embed";
  const PackedWeight* table;  // host pointer; one part
  const Token* tokens;        // [num_tokens]
  int num_tokens;
  float* residual;  // [num_tokens, K]
  int stride;
};

struct EmbedProblem {
  using Args = EmbedArgs;
  WeightDesc weight;

  std::string key() const { return weight.key(); }
  bool operator==(const EmbedProblem&) const = default;
};

enum class OutputType : uint8_t { bf16, f32 };

// What a GEMM does with its accumulators once the scales are applied, in this order.
struct Epilogue {
  bool bias = false;
  Activation activation = Activation::none;
  OutputType dtype = OutputType::bf16;  // bf16 after an activation
  bool accumulate = false;              // out += the result; only for f32

  NYBBLE_ANYWHERE bool is_gated() const { return takes_gate(activation); }
  NYBBLE_ANYWHERE bool is_f32() const { return dtype == OutputType::f32; }
  size_t element_bytes() const { return is_f32() ? sizeof(float) : sizeof(Bf16); }
  int outputs(const WeightDesc& weight) const { return weight.size_n() / (is_gated() ? 2 : 1); }
  std::string key() const {
    return std::string(bias ? " bias" : "") + activation_key(activation) +
           (accumulate ? " add_" : " ") + (is_f32() ? "f32" : "bf16");
  }
  bool operator==(const Epilogue&) const = default;
};
inline constexpr Epilogue kBf16Output{};
inline constexpr Epilogue kF32Output{.dtype = OutputType::f32};
inline constexpr Epilogue kResidualAdd{.dtype = OutputType::f32, .accumulate = true};
inline constexpr Epilogue kSwigluOutput{.activation = Activation::swiglu};

// out = epilogue(x * W^T), for x of [num_tokens, K] and W of [N, K].
struct LinearArgs {
  static constexpr std::string_view kOp = "linear";
  const PackedWeight* weight;  // host pointer
  const Bf16* x;
  int x_stride;
  int num_tokens;
  Epilogue epilogue;
  void* out;  // [num_tokens, outputs()]; may start at any column of a wider matrix
  int out_stride;
  const float* bias = nullptr;  // [N], part after part. Null unless epilogue.bias

  // The neighbors that this launch computes too, as host pointers. They are set only where the
  // kernel declares that fusion. The workspace suits either GEMM.
  const NormArgs* norm = nullptr;       // writes x
  const LinearArgs* sibling = nullptr;  // reads x
  const LinearArgs* next = nullptr;     // reads `out`, which is then only scratch

  int outputs() const { return epilogue.outputs(weight->desc); }
};

struct LinearProblem {
  using Args = LinearArgs;
  WeightDesc weight;
  Epilogue epilogue;

  std::string key() const { return weight.key() + epilogue.key(); }
  bool operator==(const LinearProblem&) const = default;
};

// A gated activation, for a gate and an up projection that cannot be one GEMM.
struct SwigluArgs {
  static constexpr std::string_view kOp = "swiglu";
  const Bf16* gate;
  const Bf16* up;
  Bf16* out;  // may be `gate` or `up`
  int num_tokens;
  int width;
  int stride;
  Activation activation = Activation::swiglu;
};

struct SwigluProblem {
  using Args = SwigluArgs;
  int width = 0;
  Activation activation = Activation::swiglu;

  std::string key() const {
    return std::to_string(width) +
           (activation == Activation::swiglu ? "" : activation_key(activation));
  }
  bool operator==(const SwigluProblem&) const = default;
};

// out[t][k] = x[t][sources[k]] * factors[k], for a weight with a g_idx or a pre_quant_scale.
struct RearrangeArgs {
  static constexpr std::string_view kOp = "rearrange";
  const Bf16* x;
  const int32_t* sources;  // [width]
  const float* factors;    // [width]
  Bf16* out;
  int num_tokens;
  int width;
  int stride;  // of x and of out
};
using RearrangeProblem = WidthProblem<RearrangeArgs>;

namespace reference {

Sum dot(const double* a, const double* b, int count);               // `count` is a multiple of 4
std::vector<double> weight_row(const HostWeight& weight, int row);  // counted through all parts
std::vector<double> embed(const HostWeight& table, std::span<const Token> tokens);
// x * W^T as [num_tokens, N], before the epilogue.
std::vector<Sum> linear(const HostWeight& weight, std::span<const double> x);
std::vector<double> swiglu(const SwigluArgs& args);
std::vector<double> rearrange(const RearrangeArgs& args);

}  // namespace reference
}  // namespace nybble
