#include <algorithm>

#include "ops/streams/streams.h"

namespace nybble::reference {
namespace {

void append_normed(std::span<const Sum> x, const float* weight, double epsilon,
                   std::vector<Sum>& out) {
  double squares = 0;
  for (const Sum& each : x) squares += each.value * each.value;
  const double rms = std::sqrt(squares / static_cast<double>(x.size()) + epsilon);
  for (size_t i = 0; i < x.size(); ++i)
    out.push_back({x[i].value * weight[i] / rms, x[i].spread * std::abs(weight[i]) / rms});
}

double agreement(const GateStreamsArgs& args, size_t token, int first, double nudge) {
  std::vector<Sum> key;
  std::vector<Sum> stream;
  for (int at = first; at < first + args.shape.width; ++at) {
    key.push_back({to_float(args.offer[token * args.offer_stride + at])});
    stream.push_back({args.streams[token * args.stride + at]});
  }
  std::vector<Sum> normed;
  append_normed(key, args.key_norm + first, args.epsilon, normed);
  append_normed(stream, args.stream_norm + first, args.epsilon, normed);
  double sum = 0;
  for (size_t i = 0; i < key.size(); ++i) {
    const double term = normed[i].value * normed[key.size() + i].value;
    sum += term + nudge * std::abs(term);
  }
  return sum / std::sqrt(args.shape.width);
}

}  // namespace

Streams update_streams(const UpdateStreamsArgs& args) {
  const auto [count, width] = args.shape;
  Streams result;
  for (size_t token = 0; token < size_t{1} * args.num_tokens; ++token) {
    const size_t row = args.gather != nullptr ? args.gather[token] : token;
    for (int stream = 0; stream < count; ++stream) {
      const double logit =
          args.logits != nullptr ? args.logits[token * args.logits_stride + stream] : 0;
      for (int i = 0; i < width; ++i) {
        const double old =
            args.streams != nullptr ? args.streams[row * args.stride + stream * width + i] : 0;
        const double branch =
            args.branch != nullptr ? args.branch[token * args.branch_stride + i] : 0;
        result.updated.push_back(
            {old + 2 * sigmoid(logit / count) * branch, std::abs(old) + 2 * std::abs(branch)});
      }
      if (args.normed == nullptr) continue;
      append_normed(std::span(result.updated).last(width), args.weight + stream * width,
                    args.epsilon, result.normed);
    }
  }
  return result;
}

std::vector<double> silu(const SiluArgs& args) {
  std::vector<double> out(size_t{1} * args.num_tokens * args.width);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = silu(double{args.factor} * args.x[i / args.width * args.stride + i % args.width]);
  return out;
}

std::vector<Sum> mix_streams(const MixStreamsArgs& args) {
  const auto [count, width] = args.shape;
  std::vector<Sum> out(size_t{1} * args.num_tokens * width);
  for (size_t i = 0; i < out.size(); ++i) {
    for (int stream = 0; stream < count; ++stream) {
      const size_t at = i / width * args.stride + stream * width + i % width;
      const double share = double{to_float(args.normed[at])} / count;
      out[i].value += sigmoid(to_float(args.gates[at])) * share;
      out[i].spread += std::abs(share);
    }
  }
  return out;
}

Streams gate_streams(const GateStreamsArgs& args, double nudge) {
  const int width = args.shape.width;
  Streams result;
  for (size_t token = 0; token < size_t{1} * args.num_tokens; ++token) {
    const Bf16* value = args.offer + token * args.offer_stride + args.shape.total();
    for (int first = 0; first < args.shape.total(); first += width) {
      const double a = agreement(args, token, first, nudge);
      const double root = std::sqrt(std::max<double>(std::abs(a), args.kLeastAgreement));
      const double gate = sigmoid(a == 0 ? 0 : std::copysign(root, a));
      std::vector<Sum> taken;
      for (int i = 0; i < width; ++i) {
        const double term = gate * to_float(value[i]);
        const double old = args.streams[token * args.stride + first + i];
        taken.push_back({term, std::abs(term)});
        result.updated.push_back({old + term, std::abs(old) + std::abs(term)});
      }
      append_normed(taken, args.taken_norm + first, args.epsilon, result.normed);
    }
  }
  return result;
}

}  // namespace nybble::reference
