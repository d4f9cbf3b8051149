#include "server/cache_salts.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <boost/hash2/sha2.hpp>

#include <fstream>
#include <random>
#include <utility>

#include "base/error.h"
#include "base/files.h"

namespace nybble::server {
namespace {

constexpr size_t kEpochLength = 16;

std::string sha256_text(const std::string& text) {
  boost::hash2::sha2_256 hash;
  hash.update(text.data(), text.size());
  return to_string(hash.result());
}

std::string new_epoch() {
  std::random_device device;
  return format_text("{:0{}x}", std::uniform_int_distribution<uint64_t>()(device), kEpochLength);
}

// A damaged file counts as another reset.
std::string stored_epoch(const std::filesystem::path& file) {
  if (!path_exists(file)) return {};
  std::string epoch(kEpochLength, '\0');
  return std::ifstream(file).read(epoch.data(), kEpochLength) ? epoch : new_epoch();
}

}  // namespace

CacheSalts::CacheSalts(std::span<const std::string> keys, std::filesystem::path folder)
    : folder_(std::move(folder)) {
  for (const std::string& key : keys) owners_.push_back({sha256_text(key), {}});
  if (keys.empty()) owners_.push_back({"open", {}});
  if (folder_.empty()) return;
  for (Owner& owner : owners_) owner.epoch = stored_epoch(file_of(owner));
}

// Hashed, so that the longest salt that a request may send stays within the engine's limit.
std::string CacheSalts::salt_for(size_t key, const std::string& cache_salt) const {
  const std::string hash = sha256_text(cache_salt);
  const std::lock_guard lock(mutex_);
  return format_text("{}:{}:{}", owners_[key].id, owners_[key].epoch, hash);
}

void CacheSalts::reset(size_t key) {
  const std::lock_guard lock(mutex_);
  Owner& owner = owners_[key];
  owner.epoch = new_epoch();
  if (folder_.empty()) return;
  const std::filesystem::path path = file_of(owner);
  const int flags = O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC;
  File(open(path.c_str(), flags, S_IRUSR | S_IWUSR), path).write(owner.epoch);
}

std::filesystem::path CacheSalts::file_of(const Owner& owner) const {
  return folder_ / (owner.id.substr(0, 16) + ".reset");
}

}  // namespace nybble::server
