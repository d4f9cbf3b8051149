#include "checkpoint/tensor_store.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

bool is_shard_name(std::string_view name) {
  constexpr size_t kMaxNameBytes = 255;
  return name.ends_with(".safetensors") && !name.starts_with('.') && name.size() <= kMaxNameBytes &&
         std::none_of(name.begin(), name.end(),
                      [](unsigned char c) { return c < ' ' || c == '/' || c == '\\'; });
}

// For a name such as model-00001-of-00003.safetensors, which says what the others are called.
void expect_sibling_shards(const fs::path& shard) {
  constexpr size_t kNumbering = std::string_view("-00001-of-00003").size();
  const std::string stem = shard.stem();
  if (stem.size() < kNumbering) return;
  const std::string base = stem.substr(0, stem.size() - kNumbering);
  const int count = std::atoi(stem.c_str() + stem.size() - 5);
  if (!stem.ends_with(format_text("-of-{:05}", count))) return;
  // Some exporters count from 0, and some of those stop short of the count.
  const auto numbered = [&](int index) {
    return shard.parent_path() / format_text("{}-{:05}-of-{:05}.safetensors", base, index, count);
  };
  const int last = path_exists(numbered(0)) ? count - 1 : count;
  for (int index = 1; index <= last; ++index) {
    if (exists_unless_broken(numbered(index))) continue;
    fail("shard {} is missing; download it", numbered(index).string());
  }
}

std::set<fs::path> unindexed_shards(const fs::path& folder) {
  std::set<fs::path> shards;
  std::string other_weights;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const fs::path& path = entry.path();
    if (is_shard_name(path.filename().string())) shards.insert(path);
    if (path.extension() == ".gguf" || path.extension() == ".bin") other_weights = path.filename();
  }
  if (error) fail("cannot list {}: {}", folder.string(), error.message());
  if (!shards.empty()) {
    expect_sibling_shards(*shards.begin());
    return shards;
  }
  if (!other_weights.empty()) {
    fail("{} holds {}, but GGUF and PyTorch files are not supported; use a safetensors checkpoint",
         folder.string(), other_weights);
  }
  fail("{} has no .safetensors file; download the weights, or use --load-format dummy",
       folder.string());
}

}  // namespace

std::set<std::string> shards_in_index(const Json& index) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : index["weight_map"].members()) {
    if (shards.insert(shard.text()).second && !is_shard_name(shard.text())) {
      shard.refuse("but must name a .safetensors file in the index's own folder");
    }
  }
  if (shards.empty()) index["weight_map"].refuse("but must give each tensor's file");
  return shards;
}

TensorStore::TensorStore(const fs::path& folder) : folder_(folder) {
  if (exists_unless_broken(folder / kSingleShard)) {
    add_shard(folder / kSingleShard);
  } else if (const Json index = Json::read_if_exists(folder / kShardIndex); index.present()) {
    add_indexed_shards(index);
  } else {
    for (const fs::path& shard : unindexed_shards(folder)) add_shard(shard);
  }
}

TensorStore::TensorStore(std::vector<Tensor> tensors, const std::string& source) : folder_(source) {
  for (Tensor& tensor : tensors) {
    std::string name = tensor.name;
    tensors_.emplace(std::move(name), std::move(tensor));
  }
}

void TensorStore::add_shard(const fs::path& path) {
  std::vector<const Tensor*>& shard = shards_.emplace_back();
  for (Tensor& tensor : map_safetensors(path)) {
    const std::string name = tensor.name;
    const auto [entry, added] = tensors_.emplace(name, std::move(tensor));
    shard.push_back(&entry->second);
    if (!added) {
      fail("tensor {} is in {} and in another shard too; remove the files of other checkpoints",
           name, path.string());
    }
  }
}

void TensorStore::add_indexed_shards(const Json& index) {
  for (const std::string& shard : shards_in_index(index)) {
    if (!exists_unless_broken(folder_ / shard)) {
      fail("shard {} is missing, though {} lists it; download it", (folder_ / shard).string(),
           kShardIndex);
    }
    add_shard(folder_ / shard);
  }
  for (const auto& [name, shard] : index["weight_map"].members()) {
    if (find(name) == nullptr) {
      fail("tensor {} is missing from {}, where {} puts it; download the checkpoint again", name,
           (folder_ / shard.text()).string(), kShardIndex);
    }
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
