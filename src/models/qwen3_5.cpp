// Qwen3.5 and 3.6, dense or MoE: Gated DeltaNet layers between gated attention layers. Every norm
// but the delta rule's own scales by 1 + w. For text, the three rotary axes coincide in plain RoPE.
#include "models/decoder.h"

namespace nybble {

Decoder describe_qwen3_5(Blueprint& blueprint) {
  const VectorId frequencies = add_rope_frequencies(blueprint);
  return {
      blueprint, NormScale::one_plus,
      [&](int layer, const std::string& prefix, const RmsNorm& norm) -> MixerLayer {
        if (blueprint.config().layers[layer] == Mixer::gated_delta) {
          return GatedDeltaNet(blueprint, {prefix, "linear_attn"});
        }
        return Attention(blueprint, {prefix, "self_attn"}, norm, frequencies, NormScale::one_plus);
      }};
}

}  // namespace nybble
