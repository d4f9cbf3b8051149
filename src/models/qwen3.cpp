// Qwen3, dense or MoE: attention in every layer, with a norm on each query and key head.
#include "models/decoder.h"

namespace nybble {

Decoder describe_qwen3(Blueprint& blueprint) {
  const VectorId frequencies = add_rope_frequencies(blueprint);
  return {blueprint, NormScale::plain,
          [&](int /*layer*/, const std::string& prefix, const RmsNorm& norm) {
            return Attention(blueprint, {prefix, "self_attn"}, norm, frequencies, NormScale::plain);
          }};
}

}  // namespace nybble
