#include "checkpoint/tensor_store.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/module_names.h"
#include "checkpoint/unwritten.h"

namespace nybble {

namespace fs = std::filesystem;

TensorStore::TensorStore(const fs::path& folder) : folder_(folder) {
  const ShardFiles files = find_shards(folder);
  expect_shards(folder, files);
  if (path_exists(folder / kSingleShard) &&
      std::ranges::find(files.names, kSingleShard) == files.names.end()) {
    log_warning("{} is left out: {} names other files", (folder / kSingleShard).string(),
                kShardIndex);
  }
  // With no index, the files beside model.safetensors may be more of the model, or anything else.
  const bool has_strays = !files.index.present() && files.names.front() == kSingleShard;
  std::vector<fs::path> paths;
  for (const std::string& name : files.names) {
    std::vector<Tensor> tensors = map_safetensors(folder / name);
    for (Tensor& tensor : tensors) tensor.name = usual_name(std::move(tensor.name));
    if (has_strays && name != kSingleShard && !extends_model(tensors)) {
      log_warning("{} is left out: its tensors repeat those of {}, or are not the model's",
                  (folder / name).string(), kSingleShard);
      continue;
    }
    add_shard(paths.emplace_back(folder / name), std::move(tensors));
  }
  expect_indexed_tensors(files.index);
  const bool trained = std::ranges::any_of(
      tensors_, [](const auto& entry) { return is_trained_matrix(entry.second); });
  for (size_t i = 0; i < paths.size(); ++i) expect_fully_written(paths[i], shards_[i], trained);
}

TensorStore::TensorStore(std::vector<Tensor> tensors, const std::string& source) : folder_(source) {
  for (Tensor& tensor : tensors) {
    std::string name = tensor.name;
    tensors_.emplace(std::move(name), std::move(tensor));
  }
}

bool TensorStore::extends_model(const std::vector<Tensor>& tensors) const {
  return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
    const std::string& name = tensor.name;
    return find(name) == nullptr &&
           (name.starts_with(kFlatPrefix) || name.starts_with("lm_head.") ||
            unserved_part(name) != nullptr);
  });
}

void TensorStore::add_shard(const fs::path& path, std::vector<Tensor> tensors) {
  std::vector<const Tensor*>& shard = shards_.emplace_back();
  for (Tensor& tensor : tensors) {
    const std::string name = tensor.name;
    const auto [entry, added] = tensors_.emplace(name, std::move(tensor));
    shard.push_back(&entry->second);
    if (!added) {
      fail("tensor {} is in {} and in another shard too; remove the files of other checkpoints",
           name, path.string());
    }
  }
}

// A missing scale or zero point would change the result in silence. But exporters keep the entries
// of the parts that they drop, and of a head that they tie.
void TensorStore::expect_indexed_tensors(const Json& index) const {
  for (const auto& [listed, shard] : index["weight_map"].members()) {
    const std::string name = usual_name(listed);
    if (find(name) != nullptr || name == "lm_head.weight" || name.ends_with(".inv_freq")) continue;
    const UnservedPart* part = unserved_part(name);
    if (part != nullptr && !has_prefix(name.substr(0, name.rfind('.') + 1))) continue;
    fail("tensor {} is missing from {}, where {} puts it; download the checkpoint again", listed,
         (folder_ / shard.text()).string(), kShardIndex);
  }
}

const Tensor* TensorStore::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? &found->second : nullptr;
}

bool TensorStore::has_prefix(std::string_view prefix) const {
  const auto found = tensors_.lower_bound(prefix);
  return found != tensors_.end() && found->first.starts_with(prefix);
}

std::vector<const Tensor*> TensorStore::starting_with(std::string_view prefix) const {
  std::vector<const Tensor*> found;
  for (auto entry = tensors_.lower_bound(prefix);
       entry != tensors_.end() && entry->first.starts_with(prefix); ++entry) {
    found.push_back(&entry->second);
  }
  return found;
}

const Tensor& TensorStore::use(const std::string& name) {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) {
    fail("tensor {} is missing from {}; the weights are incomplete or do not match config.json",
         name, folder_.string());
  }
  mark_used(*tensor);
  return *tensor;
}

void TensorStore::mark_used(const Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  used_.insert(&tensor);
}

std::vector<std::string_view> TensorStore::unused() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string_view> names;
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(&tensor)) names.emplace_back(name);
  }
  return names;
}

}  // namespace nybble
