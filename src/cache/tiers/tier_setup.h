// What the tiers below the device's prefix cache are given, and what they report.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>

namespace nybble {

struct TierSetup {
  size_t host_bytes = 0;         // 0 for no tiers
  size_t pinned_at_start = 0;    // of those; the rest is pinned while the engine is idle
  std::filesystem::path folder;  // from make_private_folder, or empty for no disk tier
  size_t disk_bytes = 0;
  std::string model;  // describes all that an entry's bytes depend on, besides its tokens and salt
};

struct TierStats {
  size_t host_bytes = 0;  // in use
  size_t host_limit = 0;
  size_t disk_bytes = 0;
  int64_t restored_tokens = 0;  // by which prefix hits grew
  int64_t bytes_to_host = 0;
  int64_t bytes_from_host = 0;  // those from the disk included
  int64_t bytes_to_disk = 0;
  int64_t bytes_from_disk = 0;
  int64_t disk_failures = 0;
};

}  // namespace nybble
