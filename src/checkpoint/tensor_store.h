// The tensors of all of a checkpoint's shards, and a record of which have been accounted for.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

namespace nybble {

inline constexpr const char* kSingleShard = "model.safetensors";
inline constexpr const char* kShardIndex = "model.safetensors.index.json";

// The files that an index names. Throws for a name that could lead out of the folder.
std::set<std::string> shards_in_index(const Json& index);

// Safe to use from several threads.
class TensorStore {
 public:
  explicit TensorStore(const std::filesystem::path& folder);
  // Tensors that the caller keeps in memory. Errors name `source` in place of a folder.
  TensorStore(std::vector<Tensor> tensors, const std::string& source);

  const Tensor* find(std::string_view name) const;
  bool has_prefix(std::string_view prefix) const;
  std::vector<const Tensor*> starting_with(std::string_view prefix) const;
  // The tensors of each file, in the order of their data.
  const std::vector<std::vector<const Tensor*>>& shards() const { return shards_; }

  // Marks a tensor as used. Throws if it is missing.
  const Tensor& use(const std::string& name);
  void mark_used(const Tensor& tensor);
  std::vector<std::string_view> unused() const;

 private:
  void add_shard(const std::filesystem::path& path);
  void add_indexed_shards(const Json& index);

  std::filesystem::path folder_;
  std::map<std::string, Tensor, std::less<>> tensors_;
  std::vector<std::vector<const Tensor*>> shards_;
  mutable std::mutex mutex_;
  std::unordered_set<const Tensor*> used_;
};

}  // namespace nybble
