// Keeps each API key's prefixes apart from the others', and from its own before a reset. Both hold
// across a restart if prefixes are kept on disk.
#pragma once

#include <cstddef>
#include <filesystem>
#include <mutex>
#include <span>
#include <string>
#include <vector>

namespace nybble::server {

class CacheSalts {
 public:
  // With no keys, everyone has key 0. `folder` is the disk tier's, or empty.
  CacheSalts(std::span<const std::string> keys, std::filesystem::path folder);

  // A salt that no request with another key can have, whatever salt that one sends.
  std::string salt_for(size_t key, const std::string& cache_salt) const;
  // That key's older prefixes then match nothing, and are evicted as any unused ones are. Throws if
  // they would match again after a restart.
  void reset(size_t key);

 private:
  struct Owner {
    std::string id;     // a hash of the key
    std::string epoch;  // changes with each reset
  };

  std::filesystem::path file_of(const Owner& owner) const;

  std::filesystem::path folder_;
  mutable std::mutex mutex_;
  std::vector<Owner> owners_;
};

}  // namespace nybble::server
