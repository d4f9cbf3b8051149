#include "kernels/cpu/nvfp4_writer.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/attention/key_steering.h"

namespace nybble::cpu {
namespace {

using namespace nvfp4_kv;

uint8_t choose_scale(const float* group) {
  float largest = 0;
  for (int i = 0; i < kNvfp4Group; ++i) largest = std::max(largest, std::abs(group[i]));
  const uint32_t first = first_scale(largest);
  float errors[kScalesTried];
  for (int i = 0; i < kScalesTried; ++i) {
    errors[i] = squared_error(group, first + i) + squared_error(group + 8, first + i);
  }
  return static_cast<uint8_t>(first + (std::ranges::min_element(errors) - errors));
}

// Rounds a key as key_steering.h says.
void steer(const AttentionShape& shape, const float* key, const Bf16* queries,
           const uint8_t* scales, float* rounded) {
  const int dim = shape.head_dim;
  const int heads = steering_heads(shape);
  float moves[kMaxNvfp4HeadDim];
  for (int i = 0; i < dim; ++i) {
    const Rounded element = round_at(key[i], scales[i / kNvfp4Group]);
    rounded[i] = element.value;
    moves[i] = element.move;
  }
  float wide[kSteeringHeads][kMaxNvfp4HeadDim];
  float products[kSteeringHeads] = {};   // q . e
  float squares[kMaxNvfp4HeadDim] = {};  // of the queries' element
  float total = 0;
  for (int head = 0; head < heads; ++head) {
    for (int i = 0; i < dim; ++i) {
      const float q = wide[head][i] = to_float(queries[head * shape.query_pitch() + i]);
      products[head] += q * (rounded[i] - key[i]);
      squares[i] += q * q;
      total += q * q;
    }
  }
  if (total == 0) return;
  const float weight = static_cast<float>(dim) / total;

  for (int turn = 0; turn < steering_moves(dim); ++turn) {
    float changes[kMaxNvfp4HeadDim] = {};  // of the cost; first the queries' share of its slope
    for (int head = 0; head < heads; ++head) {
      for (int i = 0; i < dim; ++i) changes[i] += products[head] * wide[head][i];
    }
    for (int i = 0; i < dim; ++i) {
      const float slope = rounded[i] - key[i] + weight * changes[i];
      changes[i] = moves[i] * (2 * slope + moves[i] * (1 + weight * squares[i]));
    }
    const ptrdiff_t best = std::min_element(changes, changes + dim) - changes;
    if (!(changes[best] < 0)) return;
    for (int head = 0; head < heads; ++head) products[head] += moves[best] * wide[head][best];
    rounded[best] += moves[best];
    moves[best] = -moves[best];
  }
}

}  // namespace

void balance_and_mix(const RopeCacheArgs& args, int kv_head, bool is_key, float* head) {
  const int dim = args.shape.head_dim;
  const int size = args.shape.hadamard_size();
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for (int i = 0; i < dim; ++i) {
    const float balance = args.key_balance != nullptr ? args.key_balance[kv_head * dim + i] : 1;
    head[i] *= is_key ? factor * balance : factor / balance;
  }
  for (int distance = 1; distance < size; distance *= 2) {
    for (int first = 0; first < dim; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float other = head[i + distance];
        head[i + distance] = head[i] - other;
        head[i] += other;
      }
    }
  }
}

void write_nvfp4(const AttentionShape& shape, const float* head, const Bf16* queries, void* cache,
                 size_t at) {
  uint8_t scales[kMaxNvfp4HeadDim / kNvfp4Group] = {};
  for (int i = 0; i < shape.head_dim; i += kNvfp4Group) {
    scales[i / kNvfp4Group] = choose_scale(head + i);
  }
  float steered[kMaxNvfp4HeadDim];
  if (queries != nullptr) steer(shape, head, queries, scales, steered);
  auto* bytes = static_cast<uint8_t*>(cache);
  for (int i = 0; i < shape.head_dim; i += 8) {
    const uint32_t word =
        pack_word((queries != nullptr ? steered : head) + i, scales[i / kNvfp4Group]);
    std::memcpy(bytes + word_offset(at + i), &word, sizeof word);
    bytes[scale_offset(at + i)] = scales[i / kNvfp4Group];
  }
}

}  // namespace nybble::cpu
