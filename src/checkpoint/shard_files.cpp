#include "checkpoint/shard_files.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".safetensors";

// A relative path with no hidden part, and so with no "..".
bool is_shard_path(const std::string& path) {
  constexpr size_t kMaxBytes = 255;
  const std::string framed = '/' + path;
  return path.ends_with(kExtension) && path.size() <= kMaxBytes &&
         framed.find("/.") == framed.npos && framed.find("//") == framed.npos &&
         std::ranges::none_of(path, [](unsigned char c) { return c < ' ' || c == '\\'; });
}

// Of a name such as model-00001-of-00003.safetensors.
struct Numbering {
  std::string base;
  int count = 0;  // 0 for any other name

  explicit Numbering(const std::string& name) {
    constexpr size_t kLength = std::string_view("-00001-of-00003").size();
    const std::string stem = name.substr(0, name.size() - kExtension.size());
    if (stem.size() < kLength) return;
    base = stem.substr(0, stem.size() - kLength);
    const int last = std::atoi(stem.c_str() + stem.size() - 5);
    if (stem.ends_with(format_text("-of-{:05}", last))) count = last;
  }

  std::string name(int index) const {
    return format_text("{}-{:05}-of-{:05}{}", base, index, count, kExtension);
  }
};

// Empty for a folder that is not there.
std::vector<std::string> files_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    names.push_back(entry.path().filename());
  }
  if (error && path_exists(folder)) fail("cannot list {}: {}", folder.string(), error.message());
  return names;
}

[[noreturn]] void refuse_folder_without_shards(const fs::path& folder) {
  for (const std::string& name : files_in(folder)) {
    if (!name.ends_with(".gguf") && !name.ends_with(".bin")) continue;
    fail("{} holds {}, but GGUF and PyTorch files are not supported; use a safetensors checkpoint",
         folder.string(), name);
  }
  fail("{} has no .safetensors file; download the weights, or use --load-format dummy",
       folder.string());
}

}  // namespace

std::set<std::string> shards_in_index(const Json& index) {
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : index["weight_map"].members()) {
    std::string name = shard.text();
    if (name.starts_with("./")) name.erase(0, 2);
    if (shards.insert(name).second && !is_shard_path(name)) {
      shard.refuse("but must name a .safetensors file in or below the index's own folder");
    }
  }
  if (shards.empty()) index["weight_map"].refuse("but must give each tensor's file");
  return shards;
}

std::vector<std::string> shards_among(const std::vector<std::string>& files) {
  const bool single = std::ranges::find(files, kSingleShard) != files.end();
  std::set<std::string> others;
  for (const std::string& name : files) {
    if (name == kSingleShard || !is_shard_path(name) || name.find('/') != name.npos) continue;
    // A LoRA adapter, and the weights again under Mistral's names.
    if (name.starts_with("adapter_") || name.starts_with("consolidated")) continue;
    if (!single || Numbering(name).count == 0) others.insert(name);
  }
  // A numbered shard says what the others are called. Some exporters count from 0, and some of
  // those stop short of the count.
  if (!others.empty()) {
    const Numbering numbering(*others.begin());
    const int last = numbering.count - static_cast<int>(others.contains(numbering.name(0)));
    for (int index = 1; index <= last; ++index) others.insert(numbering.name(index));
  }
  std::vector<std::string> shards(others.begin(), others.end());
  if (single) shards.insert(shards.begin(), kSingleShard);
  return shards;
}

ShardFiles find_shards(const fs::path& folder) {
  if (const Json index = Json::read_if_exists(folder / kShardIndex); index.present()) {
    const std::set<std::string> names = shards_in_index(index);
    const auto is_there = [&](const std::string& name) { return path_exists(folder / name); };
    const bool stale = is_there(kSingleShard) && !names.contains(kSingleShard) &&
                       !std::ranges::all_of(names, is_there);
    if (!stale) return {{names.begin(), names.end()}, index};
  }
  return {shards_among(files_in(folder))};
}

void expect_shards(const fs::path& folder, const ShardFiles& shards) {
  if (shards.names.empty()) refuse_folder_without_shards(folder);
  for (const std::string& name : shards.names) {
    if (exists_unless_broken(folder / name)) continue;
    fail("shard {} is missing{}; download it", (folder / name).string(),
         shards.index.present() ? format_text(", though {} lists it", kShardIndex) : "");
  }
}

}  // namespace nybble
