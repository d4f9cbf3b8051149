#include <algorithm>
#include <array>
#include <numbers>

#include "ops/linear/linear.h"

namespace nybble::reference {
namespace {

double element_at(Element element, const uint8_t* row, int k) {
  if (element == Element::e2m1) return e2m1_to_float(row[k / 2] >> 4 * (k % 2) & 15);
  if (element == Element::u4) return row[k / 2] >> 4 * (k % 2) & 15;
  if (element == Element::e4m3) return e4m3_to_float(row[k]);
  const auto bits = static_cast<uint16_t>(row[2 * k] | row[2 * k + 1] << 8);
  return element == Element::bf16 ? to_float(Bf16{bits}) : f16_to_float(bits);
}

}  // namespace

// Independent partial sums keep the processor's pipelines full.
Sum dot(const double* a, const double* b, int count) {
  std::array<double, 4> sum{};
  std::array<double, 4> squares{};
  for (int k = 0; k < count; k += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const double term = a[k + i] * b[k + i];
      sum[i] += term;
      squares[i] += term * term;
    }
  }
  return {sum[0] + sum[1] + sum[2] + sum[3],
          std::sqrt(squares[0] + squares[1] + squares[2] + squares[3])};
}

std::vector<double> weight_row(const HostWeight& weight, int row) {
  const WeightDesc& desc = weight.desc;
  size_t index = 0;
  while (row >= desc.part_sizes[index]) row -= desc.part_sizes[index++];
  const WeightPart& part = weight.parts[index];
  const uint8_t* values = part.values + row * value_bytes_per_row(desc.format, desc.size_k);
  const uint8_t* scales = part.scales + row * scale_bytes_per_row(desc.format, desc.size_k);
  const uint8_t* zeros = part.zeros + row * zero_bytes_per_row(desc.format, desc.size_k);

  const WeightFormat& format = desc.format;
  const int group_size = format.group_size != 0 ? format.group_size : desc.size_k;
  std::vector<double> wide(desc.size_k);
  for (int group = 0; group * group_size < desc.size_k; ++group) {
    const double scale =
        format.scale_type == ScaleType::none ? 1 : scale_at(format.scale_type, scales, group);
    int zero = format.element == Element::u4 ? kSymmetricZero : 0;
    if (format.zero_points) zero = zeros[group];
    for (int k = group * group_size; k < std::min((group + 1) * group_size, desc.size_k); ++k) {
      wide[k] = (element_at(format.element, values, k) - zero) * scale * part.global_scale;
    }
  }
  return wide;
}

std::vector<double> embed(const HostWeight& table, std::span<const Token> tokens) {
  std::vector<double> out;
  for (const Token token : tokens) {
    const std::vector<double> row = weight_row(table, token);
    out.insert(out.end(), row.begin(), row.end());
  }
  return out;
}

std::vector<Sum> linear(const HostWeight& weight, std::span<const double> x) {
  const int size_k = weight.desc.size_k;
  const int outputs = weight.desc.size_n();
  const size_t num_tokens = x.size() / size_k;
  std::vector<Sum> y(num_tokens * outputs);
  for (int n = 0; n < outputs; ++n) {
    const std::vector<double> w = weight_row(weight, n);
    for (size_t row = 0; row < num_tokens; ++row) {
      y[row * outputs + n] = dot(&x[row * size_k], w.data(), size_k);
    }
  }
  return y;
}

double activate(Activation activation, double gate) {
  if (activation == Activation::none) return gate;
  if (activation == Activation::relu2) return gate < 0 ? 0 : gate * gate;
  if (activation == Activation::swiglu) return silu(gate);
  if (activation == Activation::capped_swiglu)
    return kGateCap * std::tanh(gate / kGateCap) * sigmoid(gate);
  if (activation == Activation::geglu) {
    const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * gate * gate * gate);
    return gate * (1 + std::tanh(inner)) / 2;
  }
  const double clamped = std::min<double>(gate, kGateLimit);
  return clamped * sigmoid(kClampedSlope * clamped);
}

double activate_up(Activation activation, double up) {
  if (activation == Activation::capped_swiglu) return kUpCap * std::tanh(up / kUpCap);
  if (activation != Activation::clamped_swiglu) return up;
  return std::clamp<double>(up, -kGateLimit, kGateLimit) + 1;
}

std::vector<double> swiglu(const SwigluArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    for (int k = 0; k < args.width; ++k) {
      out.push_back(activate(args.activation, to_float(args.gate[row * args.stride + k])) *
                    activate_up(args.activation, to_float(args.up[row * args.stride + k])));
    }
  }
  return out;
}

std::vector<double> rearrange(const RearrangeArgs& args) {
  std::vector<double> out;
  for (size_t row = 0; row < static_cast<size_t>(args.num_tokens); ++row) {
    for (int k = 0; k < args.width; ++k) {
      out.push_back(double{args.factors[k]} *
                    to_float(args.x[row * args.stride + args.sources[k]]));
    }
  }
  return out;
}

}  // namespace nybble::reference
