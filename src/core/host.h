// What Linux grants this process, within its container's limits.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

namespace nybble {

// Each reads /proc and /sys under `root`.
std::string processor_name(const std::filesystem::path& root = "/");
int usable_cores(const std::filesystem::path& root = "/");
size_t total_memory(const std::filesystem::path& root = "/");
// The page cache counts as available, so a mapped checkpoint does not reduce this.
size_t available_memory(const std::filesystem::path& root = "/");

}  // namespace nybble
