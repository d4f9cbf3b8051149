// What Linux knows of this machine, and grants this process within its container's limits.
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

// Whether the GPU at that PCI address has a monitor, or belongs to Windows, as under WSL2.
bool drives_display(int domain, int bus, int slot, const std::filesystem::path& root = "/");
// The makers of the GPUs that Linux sees, with or without a driver that can compute on them.
struct VisibleGpus {
  bool nvidia = false;
  bool amd = false;
};
VisibleGpus visible_gpus(const std::filesystem::path& root = "/");

// Asks Linux to drop what it has cached of a folder's files.
void drop_from_page_cache(const std::filesystem::path& folder);

}  // namespace nybble
