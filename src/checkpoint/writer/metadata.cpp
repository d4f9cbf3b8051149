#include "checkpoint/writer/metadata.h"

#include <algorithm>
#include <numeric>

#include "base/json.h"
#include "base/numbers.h"
#include "base/weight.h"

namespace nybble {
namespace {

constexpr size_t kAlignment = 8;
constexpr const char* kAlgorithm = "W4A16_NVFP4";
constexpr const char* kModelOptVersion = "0.49.0";  // whose format this is

std::string file_text(const Json& value) { return value.dump(2) + "\n"; }

}  // namespace

ShardLayout lay_out_shard(std::string name, std::vector<TensorHeader> tensors) {
  // The format allows no padding, so sizes that would spoil the alignment of others come last.
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return std::gcd(a.bytes, kAlignment) > std::gcd(b.bytes, kAlignment);
  });
  ShardLayout shard{std::move(name)};
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const TensorHeader& tensor : tensors) {
    const size_t begin = shard.offsets[tensor.name] = shard.data_bytes;
    shard.data_bytes += tensor.bytes;
    header.add(tensor.name, {{"dtype", tensor.dtype},
                             {"shape", tensor.shape},
                             {"data_offsets", std::vector{begin, shard.data_bytes}}});
  }
  std::string text = header.dump();
  const uint64_t length = round_up(text.size(), kAlignment);
  text.resize(length, ' ');
  shard.header = std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
  for (auto& [tensor, offset] : shard.offsets) offset += shard.header.size();
  return shard;
}

std::string shard_index_text(const std::vector<ShardLayout>& shards) {
  Json weight_map = Json::object();
  size_t total = 0;
  for (const ShardLayout& shard : shards) {
    for (const auto& [tensor, offset] : shard.offsets) weight_map.add(tensor, shard.name);
    total += shard.data_bytes;
  }
  return file_text({{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}});
}

Nvfp4Configs nvfp4_configs(std::string_view config, const std::set<std::string>& excluded,
                           std::string_view version) {
  // Other engines know the format by the producer's name, so the true writer is in its version.
  const Json producer = {{"name", "modelopt"},
                         {"version", format_text("{}+nybble.{}", kModelOptVersion, version)}};
  const std::vector<std::string> names(excluded.begin(), excluded.end());
  const Json own = {{"quant_algo", kAlgorithm},
                    {"kv_cache_quant_algo", nullptr},
                    {"group_size", kNvfp4Group},
                    {"exclude_modules", names}};
  const Json weights = {
      {"dynamic", false}, {"num_bits", 4}, {"type", "float"}, {"group_size", kNvfp4Group}};
  const Json group = {{"weights", weights}, {"targets", std::vector{"Linear"}}};

  Json model = Json::parse(config, "config.json");
  if (Json text = model["text_config"]; text.is_object()) {
    text.erase("quantization_config");
    model.set("text_config", text);
  }
  model.set("quantization_config", {{"quant_method", "modelopt"},
                                    {"quant_algo", kAlgorithm},
                                    {"group_size", kNvfp4Group},
                                    {"config_groups", {{"group_0", group}}},
                                    {"ignore", names},
                                    {"producer", producer}});
  return {file_text({{"producer", producer}, {"quantization", own}}), file_text(model)};
}

}  // namespace nybble
