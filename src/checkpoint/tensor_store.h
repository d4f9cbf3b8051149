// The tensors of all of a checkpoint's shards, and a record of which have been accounted for.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/computed_once.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/shard_files.h"

namespace nybble {

// A folder's tensors go by their usual_name. Safe to use from several threads.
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

  ComputedOnce<float> statistics;  // of whole tensors

 private:
  bool extends_model(const std::vector<Tensor>& tensors) const;
  void add_shard(const std::filesystem::path& path, std::vector<Tensor> tensors);
  void expect_indexed_tensors(const Json& index) const;

  std::filesystem::path folder_;
  std::map<std::string, Tensor, std::less<>> tensors_;
  std::vector<std::vector<const Tensor*>> shards_;
  mutable std::mutex mutex_;
  std::unordered_set<const Tensor*> used_;
};

}  // namespace nybble
