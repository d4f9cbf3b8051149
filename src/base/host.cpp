#include "base/host.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <optional>
#include <sstream>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

// The rest of the first line that starts with `key`.
std::string text_after(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(key)) return line.substr(key.size());
  }
  return {};
}

// Nothing for a missing file or key, and for the word "max".
std::optional<size_t> number_after(const fs::path& file, std::string_view key) {
  size_t number = 0;
  if (std::istringstream(text_after(file, key)) >> number) return number;
  return std::nullopt;
}

size_t container_memory(const fs::path& root) {
  return number_after(root / "sys/fs/cgroup/memory.max", "").value_or(SIZE_MAX);
}

size_t meminfo_bytes(const fs::path& root, std::string_view key, int fallback_pages) {
  const std::optional<size_t> kib = number_after(root / "proc/meminfo", key);
  return kib ? *kib * 1024 : static_cast<size_t>(sysconf(fallback_pages) * sysconf(_SC_PAGESIZE));
}

// Empty if the folder is missing or closed to this user.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  return {fs::directory_iterator(folder, ignored), fs::directory_iterator()};
}

}  // namespace

std::string processor_name(const fs::path& root) {
  const std::string text = text_after(root / "proc/cpuinfo", "model name");
  const size_t first = text.find_first_not_of(" \t:");
  if (first == std::string::npos) return "CPU";
  return text.substr(first, text.find_last_not_of(' ') + 1 - first);
}

int usable_cores(const fs::path& root) {
  cpu_set_t allowed;
  double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                     ? CPU_COUNT(&allowed)
                     : static_cast<int>(std::thread::hardware_concurrency());
  double quota = 0;
  double period = 0;
  if (std::ifstream(root / "sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, std::ceil(quota / period));
  }
  return std::max(1, static_cast<int>(cores));
}

size_t total_memory(const fs::path& root) {
  return std::min(meminfo_bytes(root, "MemTotal:", _SC_PHYS_PAGES), container_memory(root));
}

size_t available_memory(const fs::path& root) {
  const size_t limit = container_memory(root);
  const size_t used = number_after(root / "sys/fs/cgroup/memory.stat", "anon ").value_or(0);
  return std::min(meminfo_bytes(root, "MemAvailable:", _SC_AVPHYS_PAGES),
                  limit - std::min(used, limit));
}

bool drives_display(int domain, int bus, int slot, const fs::path& root) {
  if (path_exists(root / "dev/dxg")) return true;
  const std::string address = format_text("{:04x}:{:02x}:{:02x}.0", domain, bus, slot);
  for (const fs::path& gpu : entries_of(root / "sys/bus/pci/devices" / address / "drm")) {
    for (const fs::path& connector : entries_of(gpu)) {
      if (text_after(connector / "status", "") == "connected") return true;
    }
  }
  return false;
}

VisibleGpus visible_gpus(const fs::path& root) {
  VisibleGpus gpus{path_exists(root / "dev/nvidiactl"), path_exists(root / "dev/kfd")};
  for (const fs::path& device : entries_of(root / "sys/bus/pci/devices")) {
    // Class 3 is a display controller, and class 0x12 an accelerator, such as an MI300X.
    const std::string kind = text_after(device / "class", "0x").substr(0, 2);
    if (kind != "03" && kind != "12") continue;
    const std::string vendor = text_after(device / "vendor", "0x");
    gpus.nvidia |= vendor == "10de";
    gpus.amd |= vendor == "1002";
  }
  return gpus;
}

void drop_from_page_cache(const fs::path& folder) {
  for (const fs::path& file : entries_of(folder)) {
    const int descriptor = open(file.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0) continue;
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }
}

}  // namespace nybble
