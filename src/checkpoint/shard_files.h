// Which of a checkpoint's files hold its weights, in a folder and on the Hub alike.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"

namespace nybble {

inline constexpr const char* kSingleShard = "model.safetensors";
inline constexpr const char* kShardIndex = "model.safetensors.index.json";
inline constexpr const char* kAdapterConfig = "adapter_config.json";

// The files that an index names. Throws for a name that could lead out of the folder.
std::set<std::string> shards_in_index(const Json& index);

// The weights among the files of a checkpoint that has no index. kSingleShard comes first.
std::vector<std::string> shards_among(const std::vector<std::string>& files);

struct ShardFiles {
  std::vector<std::string> names;  // within the folder, which may lack some of them
  Json index;                      // not present unless it gave the names
};

// An index decides, unless it is left over from shards that were merged into kSingleShard.
ShardFiles find_shards(const std::filesystem::path& folder);

// Throws, with the remedy, if there are none or the folder lacks one.
void expect_shards(const std::filesystem::path& folder, const ShardFiles& shards);

}  // namespace nybble
