// The JSON that describes an exported checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace nybble {

struct TensorHeader {
  std::string name;
  std::string_view dtype;
  std::vector<int64_t> shape;
  size_t bytes;
};

struct ShardLayout {
  std::string name;
  std::string header;                     // with its length before it
  std::map<std::string, size_t> offsets;  // of each tensor, from the start of the file
  size_t data_bytes = 0;
};

// Every tensor is aligned to its element, as loaders that map the file need.
ShardLayout lay_out_shard(std::string name, std::vector<TensorHeader> tensors);
std::string shard_index_text(const std::vector<ShardLayout>& shards);

struct Nvfp4Configs {
  std::string hf_quant_config;
  std::string config;
};

// Both declare W4A16_NVFP4 as Model Optimizer does. `config` is the source's valid config.json,
// `excluded` holds the names or globs of what is left unquantized, and `version` is Nybble's.
Nvfp4Configs nvfp4_configs(std::string_view config, const std::set<std::string>& excluded,
                           std::string_view version);

}  // namespace nybble
