#include <algorithm>

#include "ops/depth/depth.h"
#include "ops/norm/norm.h"

namespace nybble::reference {
namespace {

NormedRow normed_row(std::vector<Sum> row, const float* weight, double epsilon) {
  double squares = 0;
  for (const Sum& element : row) squares += element.value * element.value;
  const double size = std::sqrt(squares / static_cast<double>(row.size()) + epsilon);
  for (size_t i = 0; i < row.size(); ++i) {
    const double factor = (weight != nullptr ? weight[i] : 1) / size;
    row[i] = {row[i].value * factor, row[i].spread * std::abs(factor)};
  }
  return {std::move(row), size};
}

}  // namespace

NormedRow attend_depth(const AttendDepthArgs& args, int read, int token) {
  const DepthRead& own = args.reads[read];
  const size_t row = args.gather != nullptr ? args.gather[token] : token;
  const std::vector<float> ones(args.width, 1);
  std::vector<std::vector<double>> values;
  std::vector<double> shares;
  for (const float* source : std::span(own.sources, own.count)) {
    const float* first = source + row * args.stride;
    std::vector<double>& value = values.emplace_back(first, first + args.width);
    rms_normalize(value, ones.data(), kSourceEpsilon);
    double score = 0;
    for (int i = 0; i < args.width; ++i) score += own.query[i] * value[i];
    shares.push_back(score / std::sqrt(args.width));
  }
  const double best = std::ranges::max(shares);
  double total = 0;
  for (double& share : shares) total += share = std::exp(share - best);

  std::vector<Sum> mix(args.width);
  for (int source = 0; source < own.count; ++source) {
    for (int i = 0; i < args.width; ++i) {
      const double term = shares[source] / total * values[source][i];
      mix[i] = {mix[i].value + term, mix[i].spread + std::abs(term)};
    }
  }
  return normed_row(std::move(mix), own.weight, args.epsilon);
}

NormedRow gate_message(const GateMessagesArgs& args, int gate, int token) {
  const MessageGate& own = args.gates[gate];
  const Bf16* pair = own.pair + size_t{1} * token * args.stride;
  const Bf16* logits = own.logits + size_t{1} * token * args.stride;
  const float* sizes = own.sizes + size_t{1} * token * args.size_stride;
  std::vector<Sum> sum(args.width);
  for (int i = 0; i < args.width; ++i) {
    const double input = double{sizes[0]} * to_float(pair[i]);
    const double message = double{sizes[1]} * to_float(pair[args.width + i]);
    sum[i] = {(1 - std::tanh(double{to_float(logits[i])})) * input +
                  std::tanh(double{to_float(logits[args.width + i])}) * message,
              2 * std::abs(input) + std::abs(message)};
  }
  return normed_row(std::move(sum), own.weight, args.epsilon);
}

}  // namespace nybble::reference
