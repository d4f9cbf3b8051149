// Attention over depth, and the gate on a message. They are small beside a layer's GEMMs, so plain
// loops will do.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/kernels.h"

namespace nybble::cpu {
namespace {

// In eight sums, which the compiler can keep in a vector.
float mean_product(const float* a, const float* b, int width) {
  std::array<float, 8> sums{};
  for (int first = 0; first < width; first += 8) {
    for (int i = 0; i < 8; ++i) sums[i] += a[first + i] * b[first + i];
  }
  float total = 0;
  for (const float sum : sums) total += sum;
  return total / static_cast<float>(width);
}

// Returns what it divided by.
float write_normed_row(const std::vector<float>& row, const float* weight, float epsilon,
                       Bf16* out) {
  const auto width = static_cast<int>(row.size());
  const float size = std::sqrt(mean_product(row.data(), row.data(), width) + epsilon);
  for (int i = 0; i < width; ++i)
    out[i] = to_bf16(row[i] / size * (weight != nullptr ? weight[i] : 1.0F));
  return size;
}

void read_depth(const AttendDepthArgs& args, const DepthRead& read, size_t token) {
  const size_t start = (args.gather != nullptr ? args.gather[token] : token) * args.stride;
  const float root_width = std::sqrt(static_cast<float>(args.width));
  float sizes[kMaxDepthSources];
  float shares[kMaxDepthSources];
  float best = -HUGE_VALF;
  for (int source = 0; source < read.count; ++source) {
    const float* x = read.sources[source] + start;
    sizes[source] = std::sqrt(mean_product(x, x, args.width) + kSourceEpsilon);
    shares[source] = mean_product(read.query, x, args.width) * root_width / sizes[source];
    best = std::max(best, shares[source]);
  }
  float total = 0;
  for (int source = 0; source < read.count; ++source)
    total += shares[source] = std::exp(shares[source] - best);

  std::vector<float> mix(args.width);
  for (int source = 0; source < read.count; ++source) {
    const float factor = shares[source] / total / sizes[source];
    for (int i = 0; i < args.width; ++i) mix[i] += factor * read.sources[source][start + i];
  }
  const float size =
      write_normed_row(mix, read.weight, args.epsilon, read.out + token * args.out_stride);
  if (read.size != nullptr) read.size[token * args.size_stride] = size;
}

void gate_message(const GateMessagesArgs& args, const MessageGate& gate, size_t token) {
  const Bf16* pair = gate.pair + token * args.stride;
  const Bf16* logits = gate.logits + token * args.stride;
  const float* sizes = gate.sizes + token * args.size_stride;
  std::vector<float> sum(args.width);
  for (int i = 0; i < args.width; ++i) {
    const int other = args.width + i;
    sum[i] = (1 - std::tanh(to_float(logits[i]))) * sizes[0] * to_float(pair[i]) +
             std::tanh(to_float(logits[other])) * sizes[1] * to_float(pair[other]);
  }
  write_normed_row(sum, gate.weight, args.epsilon, gate.out + token * args.out_stride);
}

}  // namespace

void attend_depth(const AttendDepthArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens * args.count, 8 * args.width, [&](int first, int end) {
    for (int task = first; task < end; ++task) {
      const size_t token = task / args.count;
      read_depth(args, args.reads[task % args.count], token);
      if (args.cleared != nullptr && task % args.count == 0)
        std::fill_n(args.cleared + token * args.stride, args.width, 0.0F);
    }
  });
}

void gate_messages(const GateMessagesArgs& args, Workspace /*workspace*/, Threads& threads) {
  threads.run_ranges(args.num_tokens * args.count, 60 * args.width, [&](int first, int end) {
    for (int task = first; task < end; ++task)
      gate_message(args, args.gates[task % args.count], task / args.count);
  });
}

}  // namespace nybble::cpu
