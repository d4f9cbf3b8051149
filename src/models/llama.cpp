// Llama 3.x: grouped-query attention in every layer.
#include "models/decoder.h"

namespace nybble {

Decoder describe_llama(Blueprint& blueprint) {
  const VectorId frequencies = add_rope_frequencies(blueprint);
  return {blueprint, NormScale::plain,
          [&](int /*layer*/, const std::string& prefix, const RmsNorm& norm) {
            return Attention(blueprint, {prefix, "self_attn"}, norm, frequencies, std::nullopt);
          }};
}

}  // namespace nybble
