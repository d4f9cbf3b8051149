// The input is a checkpoint's config files and the index of its shards.
#include "checkpoint/config_files.h"
#include "checkpoint/shard_files.h"
#include "fuzz_target.h"

namespace nybble::fuzzing {

void fuzz(std::string_view input) {
  const auto folder = write_files(
      {"config.json", "hf_quant_config.json", "quantize_config.json", "generation_config.json"},
      input);
  allow_refusal([&] {
    for (const std::string& shard : shards_in_index(Json::parse(input, kShardIndex))) {
      require((folder / shard).lexically_normal().string().starts_with(folder.string() + "/"));
    }
  });
  const ConfigFiles files = read_config_files(folder);
  const ModelConfig& model = files.model;
  require(model.query_heads % model.kv_heads == 0 && model.rotary_dim <= model.head_dim);
  require(model.experts ? model.experts->chosen <= model.experts->routed : model.mlp_width > 0);
  for (const char* module : {"embed_tokens", "layers.0.self_attn.q_proj", "layers.1.mlp.gate",
                             "layers.1.mlp.down_proj", "layers.1.mlp.experts.3.up_proj"}) {
    const auto format = files.quantization.declared_format(files.prefix + module);
    require(!format || format->group_size % kNvfp4Group == 0);
  }
}

}  // namespace nybble::fuzzing
