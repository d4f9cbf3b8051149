// Inkling's hf_quant_config.json, which lists tensors by how their values were made. It asks for
// narrow activations too, but 16 bits suit any weights.
#include "checkpoint/exporters/exporters.h"
#include "checkpoint/module_names.h"

namespace nybble {

QuantConfig read_parameter_groups(const Json& groups) {
  QuantConfig quant;
  for (const Json& group : groups.items()) {
    const Json transform = group["weight_transform"];
    if (transform.text() == "cast") continue;
    const Declaration declared = Declaration::of([&] {
      if (transform.text() == "nvfp4_nearest") return kNvfp4A16Weights;
      if (transform.text() != "mxfp8_nearest") refuse_format(transform);
      return scaled_fp8_weights(kFp8Block);
    });
    for (const Json& tensor : group["tensors"].items()) {
      const std::string name = tensor.text();
      quant.per_module[common_name(name.substr(0, name.rfind('.')))] = declared;
    }
  }
  return quant;
}

}  // namespace nybble
